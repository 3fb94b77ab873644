"""The batch, at addresses that do not change from step to step."""

import numpy as np

from octavo.model.backends.cpu.memory import Allocator
from octavo.model.batch import Batch, Capacity, pages_for
from octavo.model.plan import Rows


class Runs:
    """The batch cut into runs of at most `longest` rows of one sequence, for attention."""

    def __init__(self, longest: int, capacity: Capacity, memory: Allocator) -> None:
        self._longest = longest
        self.bounds = memory.zeros(
            (capacity.tokens, 3), np.int32
        )  # first row, rows, the last row of their chunk
        self.count = memory.zeros((1,), np.int64)

    def fill(self, batch: Batch) -> None:
        step = self._longest
        runs = [(row, min(step, span.stop - row), span[-1]) for span in batch.spans for row in span[::step]]
        self.bounds[: len(runs)], self.count[0] = runs, len(runs)


class Inputs:
    def __init__(self, capacity: Capacity, memory: Allocator) -> None:
        self._capacity, self._memory = capacity, memory
        self.tokens, self.positions, self.segments, self.tables = (
            memory.zeros((capacity.tokens,), np.int32) for _ in range(4)
        )
        self.pages = memory.zeros((capacity.sequences * pages_for(capacity.context),), np.int32)
        self.output_rows = memory.zeros((capacity.outputs,), np.int32)
        self.row_count = {rows: memory.zeros((1,), np.int64) for rows in Rows}
        self._runs: dict[int, Runs] = {}

    def runs(self, longest: int) -> Runs:
        if longest not in self._runs:
            self._runs[longest] = Runs(longest, self._capacity, self._memory)
        return self._runs[longest]

    def fill(self, batch: Batch) -> None:
        rows, outputs = len(batch.tokens), len(batch.output_rows)
        self.tokens[:rows] = batch.tokens
        self.positions[:rows] = batch.positions
        self.segments[:rows] = batch.segments
        self.tables[:rows] = batch.tables
        self.pages[: len(batch.pages)] = batch.pages
        self.output_rows[:outputs] = batch.output_rows
        self.row_count[Rows.TOKENS][0], self.row_count[Rows.OUTPUTS][0] = rows, outputs
        for runs in self._runs.values():
            runs.fill(batch)
