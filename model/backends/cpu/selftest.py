"""Chooses the instruction set. One that has never run on real hardware must first pass a self-test."""

import logging
from contextlib import closing

import numpy as np

from octavo.model.backends import selftest
from octavo.model.backends.cpu import CpuBackend, isa
from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.backends.sampling import Softmax
from octavo.model.errors import ModelError
from octavo.model.plan import Plan
from octavo.model.plan.kv_types import KvType
from octavo.model.weights.types import Floats, WeightType

log = logging.getLogger("octavo")

_BATCH_SIZES = range(1, 25)  # between them, these take every tile of every kernel
_INT8_ERROR = 0.03  # a prob that lies halfway between two bytes may be rounded the other way


def choose_instruction_set(plan: Plan, name: str = "auto") -> InstructionSet:
    """Returns the named instruction set or the fastest, or else the next one down that works."""
    candidates = isa.supported()
    if name != "auto":
        names = [each.name for each in candidates]
        if name not in names:
            raise ModelError(name, f"unsupported instruction set on this CPU, which has {', '.join(names)}")
        candidates = candidates[names.index(name) :]
    kinds = selftest.matrix_types(plan)
    kv_type = selftest.kv_type_of(plan)
    for candidate in candidates[:-1]:
        if candidate.proven or passes_selftest(candidate, kinds, kv_type):
            return candidate
        log.warning("The %s kernels gave wrong results on this CPU, so slower ones are used", candidate.name)
    return candidates[-1]


def passes_selftest(candidate: InstructionSet, kinds: list[WeightType], kv_type: KvType) -> bool:
    """Checks a matmul of each type, attention and sampling against the reference.

    Smaller batches must also give the same bits as the whole one.
    """
    plan = selftest.plan_for(kinds, kv_type)
    expected = ReferenceBackend(plan, selftest.CAPACITY).forward(selftest.last_rows(selftest.ROWS))
    with closing(CpuBackend(plan, selftest.CAPACITY, 2, candidate)) as backend:
        logits = backend.forward(selftest.last_rows(selftest.ROWS)).copy()
        return (
            _is_close(logits, expected, kv_type)
            and all(
                np.array_equal(backend.forward(selftest.last_rows(rows)), logits[-rows:])
                for rows in _BATCH_SIZES
            )
            and np.allclose(_masses(backend.softmax, logits[0]), _masses(Softmax(), logits[0]), rtol=1e-4)
        )


def _is_close(logits: Floats, expected: Floats, kv_type: KvType) -> bool:
    is_close = np.isclose(logits, expected, atol=1e-3)
    if kv_type == "int8":
        return bool(is_close.mean() > 0.99) and np.allclose(logits, expected, atol=_INT8_ERROR)
    return bool(is_close.all())


def _masses(softmax: Softmax, logits: Floats) -> list[float]:
    weights = logits.copy()
    total = softmax.exponentiate(weights, float(logits.max()), 1).sum()
    return [float(total), softmax.mass_before(weights, int(logits.argmin()))]
