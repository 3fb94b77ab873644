"""The batch, at addresses that do not change from step to step."""

import numpy as np

from octavo.model.backends.cpu.alignment import ceil_div
from octavo.model.backends.cpu.kernels.attention.kv_cache import HeadLayout
from octavo.model.backends.cpu.kernels.attention.paged import KEY_BLOCK, MAX_SPLIT_ROWS, rows_per_job
from octavo.model.backends.cpu.kernels.attention.softmax import state_words
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.plan.batch import Batch, Capacity, pages_for
from octavo.model.plan.caches import CacheKind
from octavo.model.plan.ops import Rows


class AttentionJobs:
    """Cuts a batch into attention's jobs: ranges of one sequence's rows, and splits of their keys."""

    def __init__(self, heads: HeadLayout, capacity: Capacity, threads: int, memory: Allocator) -> None:
        self._rows_per_job = rows_per_job(heads)
        self._num_kv_heads = heads.num_kv_heads
        self._threads = threads
        self.row_ranges = memory.zeros((capacity.tokens, 2), np.int32)  # the first row, and how many
        self.job_counts = memory.zeros((2,), np.int64)  # jobs for each KV head, and splits of each range
        max_blocks = ceil_div(capacity.context, KEY_BLOCK)
        shape = (max_blocks, MAX_SPLIT_ROWS, heads.num_heads, state_words(heads.head_size))
        self.split_states = memory.zeros(shape, np.float32)

    def fill(self, batch: Batch) -> None:
        step = self._rows_per_job
        ranges = [(row, min(step, span.stop - row)) for span in batch.spans for row in span[::step]]
        num_splits = 1
        # Few rows with few heads would leave threads idle, or with unequal work.
        if len(batch.tokens) <= MAX_SPLIT_ROWS and len(ranges) * self._num_kv_heads < 4 * self._threads:
            num_splits = min(self._threads, ceil_div(max(batch.ends.tolist()), KEY_BLOCK))
        self.row_ranges[: len(ranges)] = ranges
        self.job_counts[:] = (len(ranges) * num_splits, num_splits)


class Inputs:
    """The arrays of a `Batch`, allocated once at their largest size. Each step copies its batch into them."""

    def __init__(self, capacity: Capacity, threads: int, memory: Allocator) -> None:
        self._capacity = capacity
        self._threads = threads
        self._memory = memory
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
        self._attention_jobs: dict[HeadLayout, AttentionJobs] = {}

    def attention_jobs(self, heads: HeadLayout) -> AttentionJobs:
        """Returns the jobs that all layers with these heads share."""
        if heads not in self._attention_jobs:
            self._attention_jobs[heads] = AttentionJobs(heads, self._capacity, self._threads, self._memory)
        return self._attention_jobs[heads]

    def fill(self, batch: Batch) -> None:
        rows = len(batch.tokens)
        outputs = len(batch.output_rows)
        self.tokens[:rows] = batch.tokens
        self.positions[:rows] = batch.positions
        self.chunk_ends[:rows] = batch.ends
        self.segments[:rows] = batch.segments
        for kind, table_starts in self.table_starts.items():
            table_starts[:rows] = batch.table_starts(kind)
        if self._capacity.states:
            self.runs[: len(batch.runs)] = batch.runs
            self.first_runs[: len(batch.first_runs)] = batch.first_runs
            self.num_chunks[0] = len(batch.spans)
        self.page_tables[: len(batch.pages)] = batch.pages
        self.output_rows[:outputs] = batch.output_rows
        self.num_rows[Rows.TOKENS][0] = rows
        self.num_rows[Rows.OUTPUTS][0] = outputs
        for jobs in self._attention_jobs.values():
            jobs.fill(batch)
