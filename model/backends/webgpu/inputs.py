"""The buffers through which a batch reaches the kernels."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.webgpu.gpu import Gpu, Memory
from octavo.model.backends.webgpu.kernels import ceil_div, padded
from octavo.model.plan.batch import Batch, Capacity, pages_for
from octavo.model.plan.ops import Rope, Rows
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes

QUERIES_PER_JOB = 4  # an attention job is this many queries at most, which share a sequence and a KV head
_ROW_BYTES = 24


def max_attention_jobs(tokens: int, group_size: int, capacity: Capacity) -> int:
    """Bounds the jobs of one KV head in a step. Each sequence may end in a job that is not full."""
    return min(
        tokens * ceil_div(group_size, QUERIES_PER_JOB),
        tokens * group_size // QUERIES_PER_JOB + capacity.sequences,
    )


class Inputs:
    """The batch on the device, rewritten for each step. `prelude.wgsl` declares the structures."""

    def __init__(self, gpu: Gpu, capacity: Capacity) -> None:
        self._gpu = gpu
        self._capacity = capacity
        self.step = gpu.zeros(16, "the step's counts")
        self.rows = gpu.zeros(_ROW_BYTES * capacity.tokens, "a batch's rows")
        table_bytes = 4 * capacity.sequences * pages_for(capacity.context)
        self.pages = gpu.zeros(table_bytes, "the page tables", "a lower --max-num-seqs")
        self.runs = gpu.zeros(16 * capacity.tokens, "a batch's runs")
        self.first_runs = gpu.zeros(4 * (capacity.sequences + 1), "a batch's runs")
        self.experts_used = 0
        self._output_rows: Memory | None = None
        self._cos_sin: dict[tuple[Rope, Rows], Memory] = {}
        self._jobs: dict[tuple[int, Rows], Memory] = {}
        self._looked_up: list[tuple[Tensor, Callable[[NDArray[np.integer]], Bytes], Memory]] = []

    def rows_of(self, kind: Rows) -> Memory:
        """Returns the buffer that describes each row of this kind."""
        if kind is Rows.TOKENS:
            return self.rows
        if self._output_rows is None:
            self._output_rows = self._gpu.zeros(_ROW_BYTES * self._capacity.outputs, "a batch's rows")
        return self._output_rows

    def cos_sin(self, rope: Rope, kind: Rows) -> Memory:
        """Returns the buffer for this RoPE's cosines and sines at the positions of such rows."""
        if (rope, kind) not in self._cos_sin:
            size = 8 * self._capacity.tokens * len(rope.frequencies)
            self._cos_sin[rope, kind] = self._gpu.zeros(size, "RoPE's cosines and sines")
        return self._cos_sin[rope, kind]

    def attention_jobs(self, group_size: int, kind: Rows) -> Memory:
        """Returns the buffer for the jobs of layers in which `group_size` query heads share a KV head."""
        if (group_size, kind) not in self._jobs:
            max_jobs = max_attention_jobs(self._capacity.tokens, group_size, self._capacity)
            self._jobs[group_size, kind] = self._gpu.zeros(8 * (1 + max_jobs), "attention's jobs")
        return self._jobs[group_size, kind]

    def looked_up(self, table: Tensor) -> Memory:
        """Allocates a buffer for each token's row of a table that stays on the host."""
        size = 4 * self._capacity.tokens * padded(table.columns)
        memory = self._gpu.zeros(size, "a step's rows of a mapped table", "a lower --max-num-seqs")
        self._looked_up.append((table, table.gatherer(), memory))
        return memory

    def fill(self, batch: Batch) -> None:
        write = self._gpu.write
        tokens = len(batch.tokens)
        outputs = len(batch.output_rows)
        write(self.step, np.array([tokens, outputs, tokens * self.experts_used, len(batch.spans)], np.uint32))
        columns = batch.tokens, batch.positions, batch.segments, batch.ends, batch.tables
        rows = np.stack([*columns, np.resize(batch.output_rows, tokens)], axis=1)
        write(self.rows, rows)
        if self._output_rows:
            write(self._output_rows, rows[batch.output_rows])
        write(self.pages, batch.pages)
        if self._capacity.states:
            write(self.runs, batch.runs)
            write(self.first_runs, batch.first_runs)
        for (rope, kind), memory in self._cos_sin.items():
            positions = batch.positions[batch.output_rows] if kind is Rows.OUTPUTS else batch.positions
            write(memory, rope.table(positions))
        for (group_size, kind), memory in self._jobs.items():
            jobs = [
                (first, min(QUERIES_PER_JOB, span.stop * group_size - first))
                for span in _spans(batch, kind)
                for first in range(span.start * group_size, span.stop * group_size, QUERIES_PER_JOB)
            ]
            write(memory, np.array([(len(jobs), 0), *jobs], np.uint32))
        for table, gather, memory in self._looked_up:
            values = np.zeros((tokens, padded(table.columns)), np.float32)
            values[:, : table.columns] = table.type.decode(gather(batch.tokens)).reshape(tokens, -1)
            write(memory, values)


def _spans(batch: Batch, kind: Rows) -> list[range]:
    """Gives each chunk's rows of this kind."""
    if kind is Rows.TOKENS:
        return batch.spans
    ends = np.searchsorted(batch.output_rows, [span.stop for span in batch.spans]).tolist()
    return [range(start, stop) for start, stop in pairwise([0, *ends])]
