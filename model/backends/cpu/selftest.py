"""Chooses the instruction set. One that has never run on real hardware must first pass a trial here."""

import logging
from contextlib import closing

import numpy as np

from octavo.model.backends import selftest as trial
from octavo.model.backends.cpu import CpuBackend, isa
from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.backends.softmax import Softmax
from octavo.model.errors import ModelError
from octavo.model.plan import Plan
from octavo.model.plan.kv_types import KvType
from octavo.model.weights.types import Floats, WeightType

log = logging.getLogger("octavo")

_STEPS = range(1, 25)  # of this many rows, which take every tile of every kernel


def choose_instruction_set(plan: Plan, name: str = "auto") -> InstructionSet:
    candidates = isa.supported()
    if name != "auto":
        names = [each.name for each in candidates]
        if name not in names:
            raise ModelError(name, f"unsupported instruction set on this CPU, which has {', '.join(names)}")
        candidates = candidates[names.index(name) :]
    kinds = trial.matrix_types(plan)
    for candidate in candidates[:-1]:
        if candidate.proven or passes_trial(candidate, kinds, plan.attentions()[0].kv_type):
            return candidate
        log.warning("The %s kernels gave wrong results on this CPU, so slower ones are used", candidate.name)
    return candidates[-1]


def passes_trial(candidate: InstructionSet, kinds: list[WeightType], kv_type: KvType) -> bool:
    """A matmul of each type, attention and sampling must match the reference, and steps one another."""
    plan = trial.plan_for(kinds, kv_type)
    expected = ReferenceBackend(plan, trial.CAPACITY).forward(trial.last(trial.ROWS))
    with closing(CpuBackend(plan, trial.CAPACITY, 2, candidate)) as backend:
        whole = backend.forward(trial.last(trial.ROWS)).copy()
        return (
            np.allclose(whole, expected, atol=1e-3)
            and all(np.array_equal(backend.forward(trial.last(rows)), whole[-rows:]) for rows in _STEPS)
            and np.allclose(_masses(backend.softmax, whole[0]), _masses(Softmax(), whole[0]), rtol=1e-4)
        )


def _masses(softmax: Softmax, logits: Floats) -> list[float]:
    total = softmax.weigh(weights := logits.copy(), float(logits.max()), 1).sum()
    return [float(total), softmax.mass_before(weights, int(logits.argmin()))]
