"""What attention and RoPE work out from each batch before the step: jobs, positions and angles."""

import numpy as np

from octavo.model.backends.cpu.alignment import ceil_div
from octavo.model.backends.cpu.kernels.attention.kv_cache import HeadLayout
from octavo.model.backends.cpu.kernels.attention.paged import MAX_SPLIT_ROWS, rows_per_job
from octavo.model.backends.cpu.kernels.attention.softmax import state_words
from octavo.model.backends.cpu.lowering.attention_groups import Group, group_by_prefix
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.plan.batch import Batch
from octavo.model.plan.int8_attention import KEY_BLOCK
from octavo.model.plan.ops import Rope, Rows

_JOBS_PER_THREAD = 4  # with fewer, some threads would wait for others
_ROPE_PIECE = 128  # positions whose angles are computed together


class AttentionJobs:
    """Cuts a batch into attention's jobs: ranges of rows, and splits of their keys."""

    def __init__(self, inputs: Inputs, heads: HeadLayout, rows: Rows, sees_whole_prefix: bool) -> None:
        self._sees_whole_prefix = sees_whole_prefix
        self._rows = rows
        self._rows_per_job = rows_per_job(heads)
        self._num_kv_heads = heads.num_kv_heads
        self._threads = inputs.threads
        zeros = inputs.memory.zeros
        self.row_order = zeros((inputs.capacity.tokens,), np.int32)
        self.row_ranges = zeros((inputs.capacity.tokens, 3), np.int32)  # as `attend` describes them
        self.job_counts = zeros((2,), np.int64)  # jobs for each KV head, and splits of each range
        self.num_split_rows = zeros((1,), np.int64)  # all the rows if their keys are split, or else none
        max_blocks = ceil_div(inputs.capacity.context, KEY_BLOCK)
        shape = (max_blocks, MAX_SPLIT_ROWS, heads.num_heads, state_words(heads.head_size))
        self.split_states = zeros(shape, np.float32)

    def fill(self, batch: Batch) -> None:
        spans = batch.spans if self._rows is Rows.TOKENS else _output_spans(batch)
        step = self._rows_per_job
        pieces = [span[at : at + step] for span in spans for at in range(0, len(span), step)]
        groups = [Group(list(piece), 0) for piece in pieces]
        most_rows = min(step, spans[-1].stop * self._num_kv_heads // (_JOBS_PER_THREAD * self._threads))
        num_splits = 1
        # Few rows with few heads would leave threads idle, or with unequal work.
        if (
            spans[-1].stop <= MAX_SPLIT_ROWS
            and len(groups) * self._num_kv_heads < _JOBS_PER_THREAD * self._threads
        ):
            num_splits = min(self._threads, ceil_div(max(batch.ends.tolist()), KEY_BLOCK))
        elif self._sees_whole_prefix and len(spans) > 1 and most_rows > 1:
            whole_chunks = {span: chunk for span, chunk in zip(spans, batch.spans, strict=True) if span}
            groups = group_by_prefix(batch, pieces, whole_chunks, most_rows)
        order: list[int] = []
        ranges = []
        for group in groups:
            ranges.append((len(order), len(group.rows), group.shared_blocks))
            order += group.rows
        if ranges:
            self.row_order[: len(order)] = order
            self.row_ranges[: len(ranges)] = ranges
        self.job_counts[:] = (len(ranges) * num_splits, num_splits)
        self.num_split_rows[0] = len(order) if num_splits > 1 else 0

    def move_to(self, position: int) -> None:
        """Changes nothing, since a page lies within one block of keys."""


def _output_spans(batch: Batch) -> list[range]:
    """Gives each chunk's rows among the outputs. They are its last tokens, so their positions follow on."""
    stops = batch.output_rows.searchsorted([span.stop for span in batch.spans]).tolist()
    return list(map(range, [0, *stops[:-1]], stops))


class OutputPositions:
    """Where the output rows lie in their sequences. `Inputs` has the same arrays for all the rows."""

    def __init__(self, inputs: Inputs) -> None:
        shape = (inputs.capacity.outputs,)
        self.positions = inputs.memory.zeros(shape, np.int32)
        self.chunk_ends = inputs.memory.zeros(shape, np.int32)
        self.table_starts = {kind: inputs.memory.zeros(shape, np.int32) for kind in inputs.table_starts}

    def fill(self, batch: Batch) -> None:
        rows = batch.output_rows
        self.positions[: len(rows)] = batch.positions[rows]
        self.chunk_ends[: len(rows)] = batch.ends[rows]
        for kind, table_starts in self.table_starts.items():
            table_starts[: len(rows)] = batch.table_starts(kind)[rows]

    def move_to(self, position: int) -> None:
        self.positions[0] = position
        self.chunk_ends[0] = position + 1


class RopeTable:
    """The cosines and sines of each position, [context, 2, pairs], as far as any sequence has come.

    All of a long context would take hundreds of megabytes, and seconds to compute.
    """

    def __init__(self, inputs: Inputs, angles: Rope) -> None:
        self._angles = angles
        self._filled = 0
        self.cos_sin = inputs.memory.zeros((inputs.capacity.context, 2, len(angles.frequencies)), np.float32)

    def fill(self, batch: Batch) -> None:
        end = max(batch.ends.tolist())
        while self._filled < end:
            piece = self.cos_sin[self._filled : self._filled + _ROPE_PIECE]
            piece[...] = self._angles.table(self._filled + np.arange(len(piece)))
            self._filled += len(piece)

    def move_to(self, position: int) -> None:
        """Changes nothing, since a piece is whole pages."""


class MropeTable:
    """The cosines and sines of each row of the batch, [rows, 2, pairs], since no one position gives them."""

    def __init__(self, inputs: Inputs, angles: Rope) -> None:
        tokens = inputs.capacity.tokens
        self._angles = angles
        self.cos_sin = inputs.memory.zeros((tokens, 2, len(angles.frequencies)), np.float32)
        self.rows = inputs.memory.zeros((tokens,), np.int32)
        self.rows[:] = np.arange(tokens)

    def fill(self, batch: Batch) -> None:
        self.cos_sin[: len(batch.tokens)] = self._angles.table(batch.rope_positions())


class LastKeys:
    """The position of the last key that each row sees, where an image's rows see all of it."""

    def __init__(self, inputs: Inputs, rows: Rows) -> None:
        self._rows = rows
        self.positions = inputs.memory.zeros((inputs.capacity.tokens,), np.int32)

    def fill(self, batch: Batch) -> None:
        last_keys = batch.last_keys() if self._rows is Rows.TOKENS else batch.last_keys()[batch.output_rows]
        self.positions[: len(last_keys)] = last_keys
