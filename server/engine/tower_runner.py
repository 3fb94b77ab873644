"""Runs the vision tower between the decoder's steps, for the tiles that prompts are about to reach.

A tile whose pages are cached is never reached, so it is never read again.
"""

import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeAlias

from octavo.model.backends.tower import Tower
from octavo.model.weights.types import Floats
from octavo.server.images.reader import Tiles
from octavo.server.images.row_cache import RowCache
from octavo.server.images.spans import PromptTile
from octavo.server.scheduling.sequence import Sequence

Prompts: TypeAlias = Mapping[Sequence, list[PromptTile]]  # oldest first, with a tile for each span

_PIXELS_PATIENCE_SECONDS = 0.01  # how long a step waits for an image that must be decoded again


@dataclass
class _Job:
    tile: PromptTile
    pixels: Future[Tiles] | None  # of the tile's image, until the tower has begun


class TowerRunner:
    """Gives sequences the rows of their image spans. It works on one tile at a time, in slices."""

    def __init__(self, tower: Tower, cache: RowCache | None, lookahead: int) -> None:
        """A sequence gets the rows of the spans that start within `lookahead` tokens, and so holds few."""
        self.tiles_read = 0  # since the start
        self._tower = tower
        self._cache = cache
        self._lookahead = lookahead
        self._job: _Job | None = None
        self._decoder = ThreadPoolExecutor(1, "octavo-images")

    def supply(self, prompts: Prompts, seconds: float) -> list[tuple[Sequence, BaseException]]:
        """Works for about this long, or until no rows are wanted. Returns the sequences whose tile failed."""
        deadline = time.perf_counter() + seconds
        while wanted := self._wanted_tiles(prompts):
            if self._job is None or all(self._job.tile.digest != each.digest for each in wanted.values()):
                tile = wanted[self._next_served(wanted)]
                self._job = _Job(tile, self._decoder.submit(tile.image.tiles))
            digest = self._job.tile.digest
            waiting = [sequence for sequence, tile in wanted.items() if tile.digest == digest]
            try:
                rows = self._advance(self._job, deadline - time.perf_counter())
            except BaseException as error:
                self._job = None
                return [(sequence, error) for sequence in waiting]
            if rows is None:
                return []
            self.tiles_read += 1
            self._job = None
            for sequence in waiting:
                sequence.give_rows(rows)
            if self._cache:
                self._cache.add(digest, rows)
            if time.perf_counter() > deadline:
                return []
        self._job = None
        return []

    def close(self) -> None:
        self._decoder.shutdown(cancel_futures=True)
        self._tower.close()

    def _wanted_tiles(self, prompts: Prompts) -> dict[Sequence, PromptTile]:
        """Hands out the rows that are cached, and finds the tile that each sequence then lacks first."""
        wanted = {}
        for sequence, tiles in prompts.items():
            while (number := sequence.first_span_without_rows()) is not None:
                tile = tiles[number]
                if tile.span.start >= sequence.num_computed + self._lookahead:
                    break
                if self._cache is None or (rows := self._cache.find(tile, sequence.num_computed)) is None:
                    wanted[sequence] = tile
                    break
                sequence.give_rows(rows)
        return wanted

    def _next_served(self, wanted: Mapping[Sequence, PromptTile]) -> Sequence:
        """The oldest gets every other tile, so that none starves. The shortest gets the rest, to pass it."""
        if self.tiles_read % 2:
            return next(iter(wanted))
        return min(wanted, key=lambda sequence: sequence.num_uncomputed)

    def _advance(self, job: _Job, seconds: float) -> Floats | None:
        if job.pixels is not None:
            if not wait([job.pixels], _PIXELS_PATIENCE_SECONDS).done:
                return None
            self._tower.begin(job.pixels.result()[job.tile.number])
            job.pixels = None
        return self._tower.advance(seconds)
