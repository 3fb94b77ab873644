"""The batch, at addresses that do not change from step to step."""

from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar, cast

import numpy as np

from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.plan.batch import Batch, Capacity, pages_for
from octavo.model.plan.caches import CacheKind
from octavo.model.plan.ops import Rows


class Derived(Protocol):
    """Further arrays that some op needs, which are worked out from each batch."""

    def fill(self, batch: Batch) -> None: ...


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

    def derive(self, kind: Callable[..., D], *arguments: Hashable) -> D:
        """Returns `kind(self, *arguments)`, which is made once, and is then filled with each batch."""
        key = (kind, *arguments)
        if key not in self._derived:
            self._derived[key] = kind(self, *arguments)
        return cast(D, self._derived[key])

    def fill(self, batch: Batch) -> None:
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
