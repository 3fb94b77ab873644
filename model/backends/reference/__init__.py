"""The NumPy transformer. It defines what every op means, and other back ends are tested against it."""

from collections.abc import Generator, Sequence

import numpy as np

from octavo.model.backends.host_caches import HostCaches
from octavo.model.backends.link import Link
from octavo.model.backends.reference import (
    attention,
    collectives,
    experts,
    mamba,
    mapped,
    recurrent,
    rowwise,
    vision,
)
from octavo.model.backends.reference.step import Step
from octavo.model.backends.sampling import Softmax
from octavo.model.plan import Plan
from octavo.model.plan.batch import Batch, Capacity, Chunk
from octavo.model.plan.caches import CacheKind
from octavo.model.plan.ops import unsupported_op
from octavo.model.plan.passes.fingerprint import fingerprint
from octavo.model.weights.types import Floats

# A model with any other op is refused.
FORWARD = (
    rowwise.FORWARD
    | attention.FORWARD
    | experts.FORWARD
    | recurrent.FORWARD
    | mamba.FORWARD
    | mapped.FORWARD
    | vision.FORWARD
    | collectives.FORWARD
)


class ReferenceBackend:
    """Computes in float32 on dequantized weights. Keys and values are rounded as they are cached."""

    description = "numpy"
    warning = ""
    softmax = Softmax()

    def __init__(self, plan: Plan, capacity: Capacity, link: Link | None = None) -> None:
        for op in plan.ops:
            if type(op) not in FORWARD:
                raise unsupported_op("--backend numpy", op)
        self.capacity = capacity
        self._plan = plan
        self._link = link
        self._vocab_size = plan.vocab_size
        self._weights = {tensor: tensor.values() for tensor in plan.resident_tensors()}
        self._gatherers = {table: table.gatherer() for table in plan.mapped_tensors()}
        self._caches = HostCaches(capacity)
        self._arrays = {op: list(map(self._caches.allocate, op.caches)) for op in plan.ops if op.caches}
        self._last_reads = plan.last_reads()

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        for _ in self.forward_in_slices(chunks):
            pass
        return self._output

    def forward_in_slices(self, chunks: Sequence[Chunk]) -> Generator[None, None, Floats]:
        """Does what `forward` does, and yields after each op."""
        batch = Batch.build(chunks, self._vocab_size, self.capacity)
        step = Step(batch, self._weights, self._gatherers, self.capacity, self._arrays, self._link)
        for op in self._plan.ops:
            with np.errstate(all="ignore"):  # a fault shows in the logits
                step.buffers[op.out] = FORWARD[type(op)](op, step)
            for buffer in self._last_reads[op]:
                del step.buffers[buffer]
            yield
        self._hidden = step[self._plan.hidden]
        self._output = step[self._plan.output]
        return self._output

    def hidden(self) -> Floats:
        return self._hidden

    def read_slot(self, kind: CacheKind, slot: int) -> bytes:
        return self._caches.read(kind, slot)

    def write_slot(self, kind: CacheKind, slot: int, contents: bytes) -> None:
        self._caches.write(kind, slot, contents)

    def discard_slot(self, kind: CacheKind, slot: int) -> None:
        self._caches.discard(kind, slot)

    def fingerprint(self) -> bytes:
        return fingerprint(self._plan, self._weights.values(), f"numpy {np.__version__}")

    def close(self) -> None:
        """Does nothing, since there are no threads to stop."""
