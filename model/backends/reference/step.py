"""What the functions of the NumPy back end work on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from octavo.model.backends.link import Link
from octavo.model.plan.batch import Batch, Capacity
from octavo.model.plan.ops import Buffer, Op
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes, Floats


@dataclass(frozen=True)
class Step:
    """What ops work on during one forward pass. Indexing it by a buffer or a weight gives the values."""

    batch: Batch
    weights: Mapping[Tensor, Floats]
    gatherers: Mapping[Tensor, Callable[[Any], Bytes]]  # each reads some rows of a mapped weight
    capacity: Capacity
    caches: Mapping[Op, list[Bytes]]  # for each of an op's `caches`, [slots, bytes]
    link: Link | None
    buffers: dict[Buffer, Floats] = field(default_factory=dict)

    def __getitem__(self, operand: Buffer | Tensor) -> Floats:
        return self.buffers[operand] if isinstance(operand, Buffer) else self.weights[operand]


Forward: TypeAlias = Callable[[Any, Step], Floats]  # takes an op, and returns its `out`
