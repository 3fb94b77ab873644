"""Back ends run a plan. They know ops, and never a family or a file format."""

from collections.abc import Sequence
from typing import Protocol

from octavo.model.backends.sampling import Softmax
from octavo.model.plan.batch import Capacity, Chunk
from octavo.model.plan.caches import CacheKind
from octavo.model.weights.types import Floats


class Backend(Protocol):
    """Owns the weights and the contents of the caches. One thread uses it at a time.

    Starting one on a plan with an op that it lacks raises the error of `unsupported_op`.
    """

    capacity: Capacity
    description: str  # for the banner
    warning: str  # for the banner too, if it is not empty
    softmax: Softmax  # for the rows that `forward` returns

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """Writes what the chunks add to the caches, and returns logits: [outputs, vocabulary].

        The caller may write to the result, which is valid until the next call. A chunk that does not fit the
        capacity or the vocabulary raises ValueError before anything is written. A numeric fault is not an
        exception: it shows as logits that are not finite, in that sequence alone. After BackendLost,
        no call can succeed.
        """

    def hidden(self) -> Floats:
        """Returns the hidden states of the rows that `forward` last returned, valid as long as those."""

    def read_slot(self, kind: CacheKind, slot: int) -> bytes:
        """Returns a copy of a KV page or of a recurrent state, in the back end's own layout."""

    def write_slot(self, kind: CacheKind, slot: int, contents: bytes) -> None:
        """Fills a slot with what `read_slot` gave, on any back end with the same fingerprint."""

    def discard_slot(self, kind: CacheKind, slot: int) -> None:
        """Frees a slot's memory for another kind of cache. It is called only if there are several kinds."""

    def fingerprint(self) -> bytes:
        """Hashes the plan, the weights and the arithmetic. That takes a pass over the weights."""

    def close(self) -> None:
        """Stops any threads."""


class SharedThreads(Protocol):
    """Compute threads that several back ends run on. They stop when the last of their users has closed."""

    def close(self) -> None: ...
