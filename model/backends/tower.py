"""Runs a vision tower on one tile of an image at a time, in slices between which other steps can run."""

import time
from collections.abc import Generator, Sequence
from typing import Protocol

from octavo.model.plan.batch import Chunk
from octavo.model.vision import Tile, Vision
from octavo.model.weights.types import Floats


class SlicedBackend(Protocol):
    """A back end that can pause within a step."""

    def forward_in_slices(self, chunks: Sequence[Chunk]) -> Generator[None, None, Floats]:
        """Does what `forward` does, to the same bits, and yields after each short part of the work."""

    def fingerprint(self) -> bytes: ...

    def close(self) -> None: ...


class Tower:
    """A vision tower that has started. One thread uses it at a time."""

    def __init__(self, vision: Vision, backend: SlicedBackend) -> None:
        self._vision = vision
        self._backend = backend
        self._slices: Generator[None, None, Floats] | None = None

    def begin(self, tile: Tile) -> None:
        """Takes the next tile, and abandons any that is under way."""
        self._slices = self._work_on(tile)

    def advance(self, seconds: float) -> Floats | None:
        """Works for about this long, and does at least one slice. Once the tile is done, it returns its rows.

        Those are [tokens, vision.row_width], and are the caller's to keep.
        """
        assert self._slices is not None, "no tile is under way"
        deadline = time.perf_counter() + seconds
        try:
            next(self._slices)
            while time.perf_counter() < deadline:
                next(self._slices)
        except StopIteration as finished:
            self._slices = None
            rows: Floats = finished.value
            return rows
        return None

    def fingerprint(self) -> bytes:
        """Hashes all that decides the bits of a tile's rows. That takes a pass over the weights."""
        return self._backend.fingerprint() + repr(self._vision.pixels).encode()

    def close(self) -> None:
        self._backend.close()

    def _work_on(self, tile: Tile) -> Generator[None, None, Floats]:
        chunk = self._vision.chunk_for(tile)
        yield
        rows = yield from self._backend.forward_in_slices([chunk])
        return rows.copy()
