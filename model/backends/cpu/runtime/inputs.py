"""The batch, at addresses that do not change from step to step."""

import numpy as np

from octavo.model.backends.cpu.kernels.attention import paged as attention
from octavo.model.backends.cpu.kernels.attention import softmax as attention_parts
from octavo.model.backends.cpu.kernels.attention.kv_cache import Heads
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.plan.batch import Batch, Capacity, pages_for
from octavo.model.plan.ops import Rows


class AttentionJobs:
    """The batch cut into attention's jobs: runs of one sequence's rows, each in some pieces of its keys."""

    def __init__(self, heads: Heads, capacity: Capacity, threads: int, memory: Allocator) -> None:
        self._longest, self._kv_heads, self._threads = attention.job_rows(heads), heads.kv_count, threads
        self.bounds = memory.zeros((capacity.tokens, 2), np.int32)  # the first row, and how many
        self.counts = memory.zeros((2,), np.int64)  # pieces in all, and in each run
        shape = (
            _blocks(capacity.context),
            attention.SPLIT_ROWS,
            heads.count,
            attention_parts.part_words(heads.size),
        )
        self.parts = memory.zeros(shape, np.float32)

    def fill(self, batch: Batch) -> None:
        step, pieces = self._longest, 1
        runs = [(row, min(step, span.stop - row)) for span in batch.spans for row in span[::step]]
        # Few rows with few heads would leave threads idle, or with unequal work.
        if len(batch.tokens) <= attention.SPLIT_ROWS and len(runs) * self._kv_heads < 4 * self._threads:
            pieces = min(self._threads, _blocks(max(batch.ends.tolist())))
        self.bounds[: len(runs)], self.counts[:] = runs, (len(runs) * pieces, pieces)


def _blocks(keys: int) -> int:
    return -(-keys // attention.KEY_BLOCK)


class Inputs:
    def __init__(self, capacity: Capacity, threads: int, memory: Allocator) -> None:
        self._capacity, self._threads, self._memory = capacity, threads, memory
        self.tokens, self.positions, self.ends, self.segments, self.tables = (
            memory.zeros((capacity.tokens,), np.int32) for _ in range(5)
        )
        self.pages = memory.zeros((capacity.sequences * pages_for(capacity.context),), np.int32)
        self.output_rows = memory.zeros((capacity.outputs,), np.int32)
        self.row_count = {rows: memory.zeros((1,), np.int64) for rows in Rows}
        self._runs: dict[Heads, AttentionJobs] = {}

    def runs(self, heads: Heads) -> AttentionJobs:
        if heads not in self._runs:
            self._runs[heads] = AttentionJobs(heads, self._capacity, self._threads, self._memory)
        return self._runs[heads]

    def fill(self, batch: Batch) -> None:
        rows, outputs = len(batch.tokens), len(batch.output_rows)
        self.tokens[:rows] = batch.tokens
        self.positions[:rows] = batch.positions
        self.ends[:rows] = batch.ends
        self.segments[:rows] = batch.segments
        self.tables[:rows] = batch.tables
        self.pages[: len(batch.pages)] = batch.pages
        self.output_rows[:outputs] = batch.output_rows
        self.row_count[Rows.TOKENS][0], self.row_count[Rows.OUTPUTS][0] = rows, outputs
        for runs in self._runs.values():
            runs.fill(batch)
