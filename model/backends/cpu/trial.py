"""Chooses the instruction set. One that has never run on real hardware must first pass a trial here."""

import logging
from contextlib import closing

import numpy as np

from octavo.model.backends.cpu import CpuBackend, isa
from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.batch import Capacity, Chunk, pages_for
from octavo.model.errors import ModelError
from octavo.model.kv_types import KvType
from octavo.model.plan import Plan, PlanBuilder
from octavo.model.quant import Floats, WeightType
from octavo.model.softmax import Softmax
from octavo.model.tensor import Tensor

log = logging.getLogger("octavo")

_ROWS, _WIDTH = 144, 256  # more than a block of keys
_STEPS = range(1, 25)  # of this many rows, which take every tile of every kernel
_PAGES = range(pages_for(_ROWS))[::-1]
_CAPACITY = Capacity(tokens=_ROWS, outputs=_ROWS, sequences=1, context=_ROWS, pages=len(_PAGES))


def choose_instruction_set(plan: Plan, name: str = "auto") -> InstructionSet:
    candidates = isa.supported()
    if name != "auto":
        names = [each.name for each in candidates]
        if name not in names:
            raise ModelError(name, f"unsupported instruction set on this CPU, which has {', '.join(names)}")
        candidates = candidates[names.index(name) :]
    kinds = sorted({tensor.type for tensor in plan.tensors() if tensor.rows > 1}, key=lambda kind: kind.name)
    for candidate in candidates[:-1]:
        if candidate.proven or passes_trial(candidate, kinds, plan.attentions()[0].kv_type):
            return candidate
        log.warning("The %s kernels gave wrong results on this CPU, so slower ones are used", candidate.name)
    return candidates[-1]


def passes_trial(candidate: InstructionSet, kinds: list[WeightType], kv_type: KvType) -> bool:
    """A matmul of each type, attention and sampling must match the reference, and steps one another."""
    random, b = np.random.default_rng(0), PlanBuilder()
    inputs = random.integers(-40, 41, (_ROWS, _WIDTH)).astype(np.float32)
    inputs[:, ::32] = 127  # so that rounding them to int8 changes nothing
    x = b.embed(Tensor.of("inputs", np.divide(inputs, 128, dtype=np.float32)))
    shared = b.embed(Tensor.of("keys", random.standard_normal((_ROWS, _WIDTH // 2), np.float32)))
    total = b.attention(x, shared, shared, 64, 0.1)
    for kind in kinds:
        weight = _random_weight(kind, random)
        total = b.add(total, b.scale(b.linear(x, weight), 0.1 / float(weight.values().std())))
    b.select_rows(total)
    plan = b.finish(_ROWS).with_kv_type(kv_type)
    expected = ReferenceBackend(plan, _CAPACITY).forward(_last(_ROWS))
    with closing(CpuBackend(plan, _CAPACITY, 2, candidate)) as backend:
        whole = backend.forward(_last(_ROWS)).copy()
        return (
            np.allclose(whole, expected, atol=1e-3)
            and all(np.array_equal(backend.forward(_last(rows)), whole[-rows:]) for rows in _STEPS)
            and np.allclose(_masses(backend.softmax, whole[0]), _masses(Softmax(), whole[0]), rtol=1e-4)
        )


def _last(rows: int) -> list[Chunk]:
    return [Chunk(range(_ROWS - rows, _ROWS), _ROWS - rows, _PAGES, rows)]


def _masses(softmax: Softmax, logits: Floats) -> list[float]:
    total = softmax.weigh(weights := logits.copy(), float(logits.max()), 1).sum()
    return [float(total), softmax.mass_before(weights, int(logits.argmin()))]


def _random_weight(kind: WeightType, random: np.random.Generator) -> Tensor:
    blocks = np.frombuffer(random.bytes(kind.nbytes(_WIDTH * _WIDTH)), kind.block).copy()
    for field in {"value", "d", "dmin", "m"}.intersection(kind.block.names or ()):
        floats = random.uniform(-1, 1, len(blocks)).astype(np.float32)
        blocks[field] = floats.view(np.uint32) >> 16 if kind.name == "BF16" else floats
    raw = blocks.view(np.uint8).reshape(_WIDTH, -1)
    return Tensor(kind.name, kind, (_WIDTH, _WIDTH), lambda start, stop: raw[start:stop])
