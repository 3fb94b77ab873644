"""Keeps the rows that the vision tower has made, where the prefix cache cannot stand in for them.

The prefix cache has whole pages, and an image's last rows share a page with the question that follows it. So
another question needs those few rows again. An image that comes after another text needs all of its rows.
"""

from typing import Protocol

import numpy as np
from cachetools import LRUCache

from octavo.model.plan.batch import PAGE_SIZE
from octavo.model.weights.types import Floats
from octavo.server.images.spans import PromptTile

ROW_CACHE_BYTES = 64 << 20  # half for whole tiles, and half for the ends of many more
_END_ROWS = PAGE_SIZE - 1


class RowStore(Protocol):
    """Keeps the ends of tiles for as long as it keeps their pages."""

    def read_rows(self, key: bytes, size: int) -> bytes | None: ...

    def write_rows(self, key: bytes, rows: bytes) -> None: ...


class RowCache:
    """Finds a tile's rows by its digest. It is for the engine's thread."""

    def __init__(self, row_width: int, store: RowStore | None = None) -> None:
        self._row_width = row_width
        self._store = store
        self._tiles = LRUCache[bytes, Floats](ROW_CACHE_BYTES // 2, lambda rows: rows.nbytes)
        self._ends = LRUCache[bytes, Floats](ROW_CACHE_BYTES // 2, lambda rows: rows.nbytes)

    def add(self, digest: bytes, rows: Floats) -> None:
        if rows.nbytes <= self._tiles.maxsize:
            self._tiles[digest] = rows
        self._ends[digest] = end = rows[-_END_ROWS:].copy()
        if self._store:
            self._store.write_rows(digest, end.tobytes())

    def find(self, tile: PromptTile, position: int) -> Floats | None:
        """Returns a tile's rows, [tokens, row width]. Those before `position` in the prompt may be zeros."""
        span = tile.span
        if (rows := self._tiles.get(tile.digest)) is not None:
            return rows
        count = span.stop - span.start
        if min(count, span.stop - position) > _END_ROWS:
            return None
        if (end := self._end_of(tile.digest, min(count, _END_ROWS))) is None:
            return None
        rows = np.zeros((count, self._row_width), np.float32)
        rows[-len(end) :] = end
        return rows

    def _end_of(self, digest: bytes, count: int) -> Floats | None:
        if (end := self._ends.get(digest)) is not None:
            return end
        stored = self._store.read_rows(digest, 4 * count * self._row_width) if self._store else None
        return None if stored is None else np.frombuffer(stored, np.float32).reshape(count, self._row_width)
