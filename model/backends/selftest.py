"""A small plan on which kernels that have never run on this kind of hardware can prove themselves."""

import numpy as np

from octavo.model.plan import Plan
from octavo.model.plan.batch import Capacity, Chunk, pages_for
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.kv_types import KvType
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import WeightType

ROWS = 144  # more than a block of keys
_WIDTH = 256
_PAGES = range(pages_for(ROWS))[::-1]
CAPACITY = Capacity(tokens=ROWS, outputs=ROWS, sequences=1, context=ROWS, pages=len(_PAGES))


def matrix_types(plan: Plan) -> list[WeightType]:
    return sorted({tensor.type for tensor in plan.tensors() if tensor.rows > 1}, key=lambda kind: kind.name)


def kv_type_of(plan: Plan) -> KvType:
    """Gives the type of the plan's KV caches. A pipeline's stage may have none, and then any type will do."""
    return next((op.kv_type for op in plan.attentions()), "f16")


def plan_for(kinds: list[WeightType], kv_type: KvType) -> Plan:
    """Builds a plan with attention and a matmul of each weight type, on fixed random weights."""
    rng = np.random.default_rng(0)
    builder = PlanBuilder()
    inputs = rng.integers(-40, 41, (ROWS, _WIDTH)).astype(np.float32)
    inputs[:, ::32] = 127  # so that rounding them to int8 changes nothing
    x = builder.embed(Tensor.from_array("inputs", np.divide(inputs, 128, dtype=np.float32)))
    kv = builder.embed(Tensor.from_array("keys", rng.standard_normal((ROWS, _WIDTH // 2), np.float32)))
    total = builder.attention(x, kv, kv, 64, 0.1)
    for kind in kinds:
        weight = _random_weight(kind, rng)
        product = builder.scale(builder.linear(x, weight), 0.1 / float(weight.values().std()))
        total = builder.add(total, product)
    builder.select_rows(total)
    return builder.finish(ROWS).with_kv_type(kv_type)


def last_rows(rows: int) -> list[Chunk]:
    """Makes a step of the sequence's last `rows` tokens, with logits for each."""
    return [Chunk(range(ROWS - rows, ROWS), ROWS - rows, _PAGES, rows)]


def _random_weight(kind: WeightType, rng: np.random.Generator) -> Tensor:
    blocks = np.frombuffer(rng.bytes(kind.nbytes(_WIDTH * _WIDTH)), kind.block).copy()
    for field in sorted({"value", "d", "dmin", "m"}.intersection(kind.block.names or ())):
        floats = rng.uniform(-1, 1, len(blocks)).astype(np.float32)
        blocks[field] = floats.view(np.uint32) >> 16 if kind.name == "BF16" else floats
    raw = blocks.view(np.uint8).reshape(_WIDTH, -1)
    return Tensor(kind.name, kind, (_WIDTH, _WIDTH), lambda start, stop: raw[start:stop])
