"""A back end that spans ranks. Rank 0 tells the others of each call, and each runs it on its own shard."""

import threading
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, get_args

from octavo.model.backends import Backend
from octavo.model.distributed.mpi import Ranks
from octavo.model.distributed.sharding import Layout, Shard
from octavo.model.plan.batch import Batch, Chunk
from octavo.model.plan.caches import CacheKind
from octavo.model.weights.types import Floats


class ShardedBackend:
    """Makes all the ranks look like one back end on rank 0. `local` runs this rank's shard."""

    def __init__(self, local: Backend, shard: Shard, layout: Layout, vocab_size: int, ranks: Ranks) -> None:
        self._local = local
        self._shard = shard
        self._vocab_size = vocab_size
        self._ranks = ranks
        self.capacity = local.capacity
        self.softmax = local.softmax
        self.warning = local.warning
        self.description = _describe(ranks.share(local.description), layout)
        self._lock = threading.Lock()  # so that `close` waits for a step to end
        # For each kind of cache, the bytes that each rank has of a slot.
        self._slot_bytes = {kind: ranks.gather(len(local.read_slot(kind, 0))) for kind in get_args(CacheKind)}

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        Batch.build(chunks, self._vocab_size, self.capacity)  # a bad batch must not reach the others
        logits: Floats = self._call_on_all("_forward", chunks)
        return logits

    def hidden(self) -> Floats:
        return self._local.hidden()

    def read_slot(self, kind: CacheKind, slot: int) -> bytes:
        return b"".join(self._call_on_all("_read_slot", kind, slot))

    def write_slot(self, kind: CacheKind, slot: int, contents: bytes) -> None:
        self._call_on_all("_write_slot", kind, slot, contents, self._slot_bytes[kind])

    def discard_slot(self, kind: CacheKind, slot: int) -> None:
        self._call_on_all("_discard_slot", kind, slot)

    def fingerprint(self) -> bytes:
        return sha256(b"".join(self._call_on_all("_fingerprint"))).digest()

    def close(self) -> None:
        self._call_on_all("_close")

    def follow(self) -> None:
        """Runs the calls that rank 0 broadcasts, until it closes. Every other rank spends its life here."""
        while True:
            method, arguments = self._ranks.broadcast(("", ()))
            getattr(self, method)(*arguments)
            if method == "_close":
                return

    def _call_on_all(self, method: str, *arguments: Any) -> Any:
        """Runs a method on every rank, and returns rank 0's result."""
        with self._lock:
            try:
                self._ranks.broadcast((method, arguments))
                return getattr(self, method)(*arguments)
            except Exception as error:  # the ranks are no longer in step, and cannot be again
                self._ranks.check()
                self._ranks.lose(f"Rank 0 has failed: {error!r}.")
                self._ranks.check()

    def _forward(self, chunks: Sequence[Chunk]) -> Floats:
        logits = self._local.forward(list(map(self._shard.local_chunk, chunks)))
        self._ranks.check()
        return logits

    def _read_slot(self, kind: CacheKind, slot: int) -> list[bytes]:
        return self._ranks.gather(self._local.read_slot(kind, slot))

    def _write_slot(self, kind: CacheKind, slot: int, contents: bytes, sizes: list[int]) -> None:
        start = sum(sizes[: self._ranks.rank])
        self._local.write_slot(kind, slot, contents[start : start + sizes[self._ranks.rank]])

    def _discard_slot(self, kind: CacheKind, slot: int) -> None:
        self._local.discard_slot(kind, slot)

    def _fingerprint(self) -> list[bytes]:
        return self._ranks.gather(self._local.fingerprint())

    def _close(self) -> None:
        self._local.close()
        self._ranks.close()


def _describe(backends: list[str], layout: Layout) -> str:
    """Describes the ranks for the banner. Machines may differ in their instruction sets and their cores."""
    sizes = {"tensor": layout.tensor, "pipeline": layout.pipeline}
    kinds = " x ".join(f"{size} {kind}" for kind, size in sizes.items() if size > 1)
    if len(counts := Counter(backends)) == 1:
        return f"{backends[0]}, on each of {kinds}-parallel ranks"
    return f"{kinds}-parallel ranks: " + "; ".join(f"{n} with {backend}" for backend, n in counts.items())
