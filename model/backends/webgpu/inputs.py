"""The buffers through which a batch reaches the kernels."""

import numpy as np

from octavo.model.backends.webgpu.gpu import Gpu, Memory
from octavo.model.backends.webgpu.kernels import ceil_div
from octavo.model.plan.batch import Batch, Capacity, pages_for
from octavo.model.plan.ops import Rope

QUERIES_PER_JOB = 4  # an attention job is this many queries at most, which share a sequence and a KV head


def max_attention_jobs(tokens: int, group_size: int, capacity: Capacity) -> int:
    """Bounds the jobs of one KV head in a step. Each sequence may end in a job that is not full."""
    return min(
        tokens * ceil_div(group_size, QUERIES_PER_JOB),
        tokens * group_size // QUERIES_PER_JOB + capacity.sequences,
    )


class Inputs:
    """The batch on the device, rewritten for each step. `shaders/prelude.wgsl` declares the structures."""

    def __init__(self, gpu: Gpu, capacity: Capacity) -> None:
        self._gpu = gpu
        self._capacity = capacity
        self.step = gpu.zeros(16, "the step's counts")
        self.rows = gpu.zeros(24 * capacity.tokens, "a batch's rows")
        table_bytes = 4 * capacity.sequences * pages_for(capacity.context)
        self.pages = gpu.zeros(table_bytes, "the page tables", "a lower --max-num-seqs")
        self.experts_used = 0
        self._cos_sin: dict[Rope, Memory] = {}
        self._jobs: dict[int, Memory] = {}

    def cos_sin(self, rope: Rope) -> Memory:
        """Returns the buffer for this RoPE's cosines and sines at the batch's positions."""
        if rope not in self._cos_sin:
            size = 8 * self._capacity.tokens * len(rope.frequencies)
            self._cos_sin[rope] = self._gpu.zeros(size, "RoPE's cosines and sines")
        return self._cos_sin[rope]

    def attention_jobs(self, group_size: int) -> Memory:
        """Returns the buffer for the jobs of layers in which `group_size` query heads share a KV head."""
        if group_size not in self._jobs:
            max_jobs = max_attention_jobs(self._capacity.tokens, group_size, self._capacity)
            self._jobs[group_size] = self._gpu.zeros(8 * (1 + max_jobs), "attention's jobs")
        return self._jobs[group_size]

    def fill(self, batch: Batch) -> None:
        write = self._gpu.write
        tokens = len(batch.tokens)
        outputs = len(batch.output_rows)
        write(self.step, np.array([tokens, outputs, tokens * self.experts_used], np.uint32))
        columns = batch.tokens, batch.positions, batch.segments, batch.ends, batch.tables
        write(self.rows, np.stack([*columns, np.resize(batch.output_rows, tokens)], axis=1))
        write(self.pages, batch.pages)
        for rope, memory in self._cos_sin.items():
            write(memory, rope.table(batch.positions))
        for group_size, memory in self._jobs.items():
            jobs = [
                (first, min(QUERIES_PER_JOB, rows.stop * group_size - first))
                for rows in batch.spans
                for first in range(rows.start * group_size, rows.stop * group_size, QUERIES_PER_JOB)
            ]
            write(memory, np.array([(len(jobs), 0), *jobs], np.uint32))
