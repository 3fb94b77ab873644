"""The buffers through which a batch reaches the kernels."""

import numpy as np

from octavo.model.backends.webgpu.gpu import Gpu, Memory
from octavo.model.plan.batch import Batch, Capacity, pages_for
from octavo.model.plan.ops import Rope

QUERIES = 4  # in a job of attention


def most_attention_jobs(tokens: int, sharing: int, capacity: Capacity) -> int:
    """Each sequence may end in a job that is not full."""
    return min(tokens * -(-sharing // QUERIES), tokens * sharing // QUERIES + capacity.sequences)


class Inputs:
    """`shaders/prelude.wgsl` declares the structures."""

    def __init__(self, gpu: Gpu, capacity: Capacity) -> None:
        self._gpu, self._capacity = gpu, capacity
        self.step, self.rows = (
            gpu.zeros(16, "the step's counts"),
            gpu.zeros(24 * capacity.tokens, "a batch's rows"),
        )
        tables = 4 * capacity.sequences * pages_for(capacity.context)
        self.pages = gpu.zeros(tables, "the page tables", "a lower --max-num-seqs")
        self.experts_used = 0
        self._turns: dict[Rope, Memory] = {}
        self._jobs: dict[int, Memory] = {}

    def turns(self, rope: Rope) -> Memory:
        if rope not in self._turns:
            self._turns[rope] = self._gpu.zeros(
                8 * self._capacity.tokens * len(rope.frequencies), "RoPE's turns"
            )
        return self._turns[rope]

    def attention_jobs(self, sharing: int) -> Memory:
        """For layers in which this many heads share a KV head."""
        if sharing not in self._jobs:
            most = most_attention_jobs(self._capacity.tokens, sharing, self._capacity)
            self._jobs[sharing] = self._gpu.zeros(8 * (1 + most), "attention's jobs")
        return self._jobs[sharing]

    def fill(self, batch: Batch) -> None:
        write, tokens, outputs = self._gpu.write, len(batch.tokens), len(batch.output_rows)
        write(self.step, np.array([tokens, outputs, tokens * self.experts_used], np.uint32))
        columns = batch.tokens, batch.positions, batch.segments, batch.ends, batch.tables
        write(self.rows, np.stack([*columns, np.resize(batch.output_rows, tokens)], axis=1))
        write(self.pages, batch.pages)
        for rope, memory in self._turns.items():
            write(memory, rope.table(batch.positions))
        for sharing, memory in self._jobs.items():
            jobs = [
                (first, min(QUERIES, rows.stop * sharing - first))
                for rows in batch.spans
                for first in range(rows.start * sharing, rows.stop * sharing, QUERIES)
            ]
            write(memory, np.array([(len(jobs), 0), *jobs], np.uint32))
