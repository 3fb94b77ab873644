"""The batch, at addresses that do not change from step to step."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, TypeVar, cast, runtime_checkable

import numpy as np

from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.plan.batch import PAGE_SIZE, Batch, Capacity, Chunk, pages_for
from octavo.model.plan.caches import CacheKind
from octavo.model.plan.ops import Rows


class Derived(Protocol):
    """Further arrays that some op needs, which are worked out from each batch."""

    def fill(self, batch: Batch) -> None: ...


@runtime_checkable
class Movable(Protocol):
    """Derived arrays that need no new batch when a batch of one row moves on within its page."""

    def move_to(self, position: int) -> None: ...


D = TypeVar("D", bound=Derived)


class Inputs:
    """The arrays of a `Batch`, allocated once at their largest size. Each step copies its batch into them."""

    def __init__(self, capacity: Capacity, threads: int, memory: Allocator) -> None:
        self.capacity = capacity
        self.threads = threads
        self.memory = memory
        self.tokens = memory.zeros((capacity.tokens,), np.int32)
        self.positions = memory.zeros((capacity.tokens,), np.int32)
        self.chunk_ends = memory.zeros((capacity.tokens,), np.int32)
        self.segments = memory.zeros((capacity.tokens,), np.int32)
        # Where each row's page table starts in `page_tables`.
        kinds: list[CacheKind] = ["full", "window"] if capacity.window else ["full"]
        self.table_starts = {kind: memory.zeros((capacity.tokens,), np.int32) for kind in kinds}
        max_tables = len(kinds) * capacity.sequences
        self.page_tables = memory.zeros((max_tables * pages_for(capacity.context),), np.int32)
        self.runs = memory.zeros((capacity.tokens, 4), np.int32)
        self.first_runs = memory.zeros((capacity.sequences + 1,), np.int32)
        self.num_chunks = memory.zeros((1,), np.int64)
        self.output_rows = memory.zeros((capacity.outputs,), np.int32)
        self.num_rows = {rows: memory.zeros((1,), np.int64) for rows in Rows}  # `experts.sort` sets ROUTES
        self._derived: dict[Hashable, Derived] = {}
        self._movable: list[Movable] = []
        # If the arrays hold one decode: the positions that it can move to, and the rest of its chunk.
        self._later_positions = range(0)
        self._rest_of_chunk: tuple[object, ...] = ()

    def derive(self, kind: Callable[..., D], *arguments: Hashable) -> D:
        """Returns `kind(self, *arguments)`, which is made once, and is then filled with each batch."""
        key = (kind, *arguments)
        if key not in self._derived:
            derived = self._derived[key] = kind(self, *arguments)
            if isinstance(derived, Movable):
                self._movable.append(derived)
        return cast(D, self._derived[key])

    def load(self, chunks: Sequence[Chunk], vocab_size: int) -> int:
        """Checks a step's chunks, puts them in the arrays, and returns the number of output rows.

        One user's steps mostly differ only in a token and its position. To build each batch anew would take
        several percent of a small model's step.
        """
        if len(chunks) == 1 and self._moves_on(chunk := chunks[0]) and 0 <= chunk.tokens[0] < vocab_size:
            self.tokens[0] = chunk.tokens[0]
            self.positions[0] = chunk.start
            self.chunk_ends[0] = chunk.start + 1
            for derived in self._movable:
                derived.move_to(chunk.start)
            return 1
        self._later_positions = range(0)
        batch = Batch.build(chunks, vocab_size, self.capacity)
        self._fill(batch)
        if len(batch.tokens) == len(batch.output_rows) == 1:
            self._note_decode(chunks[0])
        return len(batch.output_rows)

    def _moves_on(self, chunk: Chunk) -> bool:
        is_later = len(chunk.tokens) == 1 and chunk.start in self._later_positions
        return is_later and chunk[2:] == self._rest_of_chunk

    def _note_decode(self, chunk: Chunk) -> None:
        is_plain = not (self.capacity.states or chunk.images) and chunk.second_text is None
        if is_plain and len(self._movable) == len(self._derived):
            page_end = pages_for(chunk.start + 1) * PAGE_SIZE
            self._later_positions = range(chunk.start + 1, min(page_end, self.capacity.context))
            self._rest_of_chunk = tuple(each.copy() if isinstance(each, list) else each for each in chunk[2:])

    def _fill(self, batch: Batch) -> None:
        rows = len(batch.tokens)
        outputs = len(batch.output_rows)
        self.tokens[:rows] = batch.tokens
        self.positions[:rows] = batch.positions
        self.chunk_ends[:rows] = batch.ends
        self.segments[:rows] = batch.segments
        for kind, table_starts in self.table_starts.items():
            table_starts[:rows] = batch.table_starts(kind)
        if self.capacity.states:
            self.runs[: len(batch.runs)] = batch.runs
            self.first_runs[: len(batch.first_runs)] = batch.first_runs
            self.num_chunks[0] = len(batch.spans)
        self.page_tables[: len(batch.pages)] = batch.pages
        self.output_rows[:outputs] = batch.output_rows
        self.num_rows[Rows.TOKENS][0] = rows
        self.num_rows[Rows.OUTPUTS][0] = outputs
        for derived in self._derived.values():
            derived.fill(batch)
