"""A back end that spans ranks. Rank 0 tells the others of each call, and each runs it on its own shard."""

import threading
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from octavo.model.backends import Backend
from octavo.model.distributed.mpi import Ranks
from octavo.model.distributed.sharding import Layout, Shard
from octavo.model.plan.batch import Batch, Chunk
from octavo.model.weights.types import Floats


class ShardedBackend:
    def __init__(self, own: Backend, shard: Shard, layout: Layout, vocab_size: int, ranks: Ranks) -> None:
        self._own, self._shard, self._vocab_size, self._ranks = own, shard, vocab_size, ranks
        self.capacity, self.softmax, self.warning = own.capacity, own.softmax, own.warning
        self.description = _described(ranks.share(own.description), layout)
        self._turn = threading.Lock()  # so that `close` waits for a step to end
        self._page_bytes = ranks.gather(len(own.read_page(0)))

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        Batch.build(chunks, self._vocab_size, self.capacity)  # a bad batch must not reach the others
        logits: Floats = self._call("_forward", chunks)
        return logits

    def hidden(self) -> Floats:
        return self._own.hidden()

    def read_page(self, page: int) -> bytes:
        return b"".join(self._call("_read_page", page))

    def write_page(self, page: int, contents: bytes) -> None:
        self._call("_write_page", page, contents, self._page_bytes)

    def fingerprint(self) -> bytes:
        return sha256(b"".join(self._call("_fingerprint"))).digest()

    def close(self) -> None:
        self._call("_close")

    def follow(self) -> None:
        """What every rank but the first does, until that one closes."""
        while True:
            method, arguments = self._ranks.broadcast(("", ()))
            getattr(self, method)(*arguments)
            if method == "_close":
                return

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._turn:
            try:
                self._ranks.broadcast((method, arguments))
                return getattr(self, method)(*arguments)
            except Exception as error:  # the ranks are no longer in step, and cannot be again
                self._ranks.check()
                self._ranks.lose(f"Rank 0 has failed: {error!r}.")
                self._ranks.check()

    def _forward(self, chunks: Sequence[Chunk]) -> Floats:
        logits = self._own.forward(list(map(self._shard.local_chunk, chunks)))
        self._ranks.check()
        return logits

    def _read_page(self, page: int) -> list[bytes]:
        return self._ranks.gather(self._own.read_page(page))

    def _write_page(self, page: int, contents: bytes, sizes: list[int]) -> None:
        start = sum(sizes[: self._ranks.rank])
        self._own.write_page(page, contents[start : start + sizes[self._ranks.rank]])

    def _fingerprint(self) -> list[bytes]:
        return self._ranks.gather(self._own.fingerprint())

    def _close(self) -> None:
        self._own.close()
        self._ranks.close()


def _described(backends: list[str], layout: Layout) -> str:
    """Machines may differ in their instruction sets and their cores."""
    kinds = " x ".join(f"{size} {kind}" for kind, size in vars(layout).items() if size > 1)
    if len(counts := Counter(backends)) == 1:
        return f"{backends[0]}, on each of {kinds}-parallel ranks"
    return f"{kinds}-parallel ranks: " + "; ".join(f"{n} with {backend}" for backend, n in counts.items())
