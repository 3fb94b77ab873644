"""Paged attention: softmax(q @ keys.T * scale) @ values, over the pages of each row's sequence.

Keys are taken in blocks of KEY_BLOCK, which start at fixed positions and span several pages. Each block gives
a query a softmax state, and the states are merged in order. A key that a query may not see gets a prob of
exactly zero. So a query's result is the same whichever other queries share its job, and however its blocks
are split among jobs.
"""

from collections.abc import Iterator
from typing import NamedTuple

from octavo.model.backends.cpu.kernels.attention import int8_heads, softmax
from octavo.model.backends.cpu.kernels.attention.float_products import FloatProducts
from octavo.model.backends.cpu.kernels.attention.int8_products import Int8Products
from octavo.model.backends.cpu.kernels.attention.key_blocks import SCORES_STRIDE, Context
from octavo.model.backends.cpu.kernels.attention.kv_cache import HeadLayout
from octavo.model.backends.cpu.kernels.kernel import ByteArray, F32Array, I32Array, I64Array, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32
from octavo.model.plan.batch import PAGE_SIZE
from octavo.model.plan.int8_attention import KEY_BLOCK

MAX_SPLIT_ROWS = 8  # in a batch whose keys are split among jobs
_JOB_QUERIES = 48


class AttentionParams(NamedTuple):
    scale: float
    sliding_window: int | None
    softcap: float | None
    causal: bool

    def first_key(self, position: Value) -> Value:
        """Finds the first key that the query at a position can see."""
        return (position + 1 - self.sliding_window).max(0) if self.sliding_window else position.like(0)

    def last_key(self, position: Value, chunk_end: Value) -> Value:
        """Finds the last key that the query at a position can see."""
        if self.causal:
            return position
        return (position + self.sliding_window).min(chunk_end) - 1 if self.sliding_window else chunk_end - 1

    def first_block(self, position: Value) -> Value:
        return self.first_key(position) // KEY_BLOCK


def rows_per_job(heads: HeadLayout) -> int:
    return max(1, _JOB_QUERIES // heads.queries_per_kv)


def attend(
    k: Kernel,
    out: F32Array,
    q: F32Array,
    cache: ByteArray,
    split_states: F32Array,
    positions: I32Array,
    chunk_ends: I32Array,
    last_keys: I32Array | None,
    table_starts: I32Array,
    page_tables: I32Array,
    row_order: I32Array,
    row_ranges: I32Array,
    job_counts: I64Array,
    sinks: F32Array | None,
    position_bias: F32Array | None,
    *,
    heads: HeadLayout,
    params: AttentionParams,
) -> None:
    """Computes attention for prefill and decode alike.

    Shapes: out and q [rows, heads * head size]; cache [pages, bytes];
        split_states [blocks, MAX_SPLIT_ROWS, heads, state words]; positions, chunk_ends and table_starts
        [rows]; last_keys [rows], the last that each row sees, if a causal row may see past its own;
        page_tables has every sequence's page table, end to end; row_order [rows];
        row_ranges [ranges, 3], as (start in row_order, rows, shared blocks);
        job_counts [2], as (jobs for each KV head, splits); sinks [heads];
        position_bias [heads, 2 * reach + 1], with its first and last columns repeated KEY_BLOCK times more.
    Job: one KV head, one range of rows, and one split of its blocks of keys. Its queries are
        [rows, queries_per_kv], flattened. The rows are one sequence's, or else they are the whole chunks of
        several sequences whose first blocks lie in the same pages.
    Loops: any shared blocks, for all the rows at once; then each sequence's own blocks. For each block come
        the scores, each query's softmax, the weighted values, and each query's merge.

    With more than one split, as in flash decoding, it leaves each block's states for `merge_splits`.
    """
    head_size = heads.head_size
    state_words = softmax.state_words(head_size)
    jobs_per_head = job_counts[0]
    num_splits = job_counts[1]
    is_unsplit = num_splits.equals(1)

    kv_head = k.job // jobs_per_head
    row_range = row_ranges.row(k.job % jobs_per_head // num_splits)
    split = k.job % num_splits
    rows = row_order + row_range[0]
    num_rows = row_range[1]
    shared_blocks = row_range[2]
    next_job = (k.job + 1).min(jobs_per_head * heads.num_kv_heads - 1)
    next_row = row_order[row_ranges.row(next_job % jobs_per_head // num_splits)[0]]
    max_queries = rows_per_job(heads) * heads.queries_per_kv
    accumulators = k.scratch(F32, max_queries * state_words)

    def context_of(row: Value, head: Value, length: Value) -> Context:
        start = params.first_key(positions[row]) & -PAGE_SIZE if params.sliding_window else None
        return Context(cache, page_tables + table_starts[row], head, start, length)

    def last_key_of(row: Value, chunk_end: Value) -> Value:
        return last_keys[row] if last_keys else params.last_key(positions[row], chunk_end)

    def row_and_head(query: Value) -> tuple[Value, Value]:
        head = kv_head * heads.queries_per_kv + query % heads.queries_per_kv
        return rows[query // heads.queries_per_kv], head

    def attend_to_blocks(first_query: Value, num_queries: Value, length: Value, first_block: Value) -> None:
        """Takes some of the job's queries through the keys up to `length`, which lie in the same pages."""
        first_row, _ = row_and_head(first_query)
        chunk_end = chunk_ends[first_row]
        context = context_of(first_row, kv_head, length)
        next_context = context_of(next_row, next_job // jobs_per_head, chunk_ends[next_row])
        arithmetic = Int8Products if heads.kv_type == "int8" else FloatProducts
        products = arithmetic(k, heads, num_queries, max_queries, context, next_context)
        with k.loop(0, num_queries) as query:
            row, head = row_and_head(first_query + query)
            products.set_query(query, q.row(row) + head * head_size, params.scale)

        num_blocks = (length + KEY_BLOCK - 1) // KEY_BLOCK - first_block
        split_start = first_block + num_blocks * split // num_splits
        split_stop = first_block + num_blocks * (split + 1) // num_splits
        with k.loop(split_start, split_stop) as block:
            first_key = block * KEY_BLOCK
            num_keys = (length - first_key).min(KEY_BLOCK)
            products.compute_scores(first_key, num_keys)
            with k.loop(0, num_queries) as query:
                row, head = row_and_head(first_query + query)
                position = positions[row]
                if position_bias:
                    scores = products.scores + query * SCORES_STRIDE
                    _add_position_bias(k, scores, num_keys, position_bias, heads, head, first_key - position)
                # These two are counted within the block.
                first_visible = (
                    params.first_key(position) - first_key if params.sliding_window else k.index(0)
                )
                last_visible = (last_key_of(row, chunk_end) - first_key).min(num_keys - 1)
                products.softmax(query, num_keys, (first_visible, last_visible), params.softcap)
            products.weighted_values(first_key, num_keys)
            with k.loop(0, num_queries) as query:
                state = products.states + query * state_words
                with k.if_(is_unsplit):
                    softmax.merge_state(
                        k, accumulators + (first_query + query) * state_words, state, head_size
                    )
                with k.if_(num_splits > 1):
                    row, head = row_and_head(first_query + query)
                    _split_state(split_states, heads, block, row, head).store(state.load(state_words))

    with k.loop(0, num_rows * heads.queries_per_kv) as query:
        _, head = row_and_head(query)
        softmax.clear_state(k, accumulators + query * state_words, head_size, sinks[head] if sinks else None)

    # The shared blocks and each sequence's own are turns of one loop, so that their code is emitted once.
    shared_left = Variable(shared_blocks)
    rows_done = Variable(k.index(0))
    with k.while_(lambda: rows_done.get() < num_rows):
        is_shared = shared_left.get() > 0
        done = rows_done.get()
        position = positions[rows[done]]
        chunk_end = chunk_ends[rows[done]]
        own_rows = (chunk_end - position).min(num_rows - done)
        # `merge_splits` reads every block up to the chunk's end, so splits must write them all.
        own_length = (last_key_of(rows[done + own_rows - 1], chunk_end) + 1).where(is_unsplit, chunk_end)
        attend_to_blocks(
            first_query=done * heads.queries_per_kv,
            num_queries=num_rows.where(is_shared, own_rows) * heads.queries_per_kv,
            length=(shared_blocks * KEY_BLOCK).where(is_shared, own_length),
            first_block=k.index(0).where(is_shared, params.first_block(position).max(shared_blocks)),
        )
        rows_done.set(done.where(is_shared, done + own_rows))
        shared_left.set(0)

    with k.if_(is_unsplit), k.loop(0, num_rows * heads.queries_per_kv) as query:
        row, head = row_and_head(query)
        _write_head(k, heads, accumulators + query * state_words, out.row(row) + head * head_size)


def merge_splits(
    k: Kernel,
    out: F32Array,
    split_states: F32Array,
    positions: I32Array,
    chunk_ends: I32Array,
    sinks: F32Array | None,
    *,
    heads: HeadLayout,
    params: AttentionParams,
) -> None:
    """Merges the softmax states that the splits of `attend` left. If there was one split, it has no jobs.

    Shapes: as in `attend`.
    Job: one row, and the heads that share one KV head.
    Loops: blocks of keys, in the order in which a single job would merge them, then heads.
    """
    head_size = heads.head_size
    state_words = softmax.state_words(head_size)
    row = k.job // heads.num_kv_heads
    first_head = k.job % heads.num_kv_heads * heads.queries_per_kv
    accumulators = k.scratch(F32, heads.queries_per_kv * state_words)

    def each_head() -> Iterator[tuple[Value, Pointer]]:
        with k.loop(0, heads.queries_per_kv) as query:
            yield first_head + query, accumulators + query * state_words

    for head, accumulator in each_head():
        softmax.clear_state(k, accumulator, head_size, sinks[head] if sinks else None)
    end_block = (chunk_ends[row] + KEY_BLOCK - 1) // KEY_BLOCK
    with k.loop(params.first_block(positions[row]), end_block) as block:
        for head, accumulator in each_head():
            softmax.merge_state(
                k, accumulator, _split_state(split_states, heads, block, row, head), head_size
            )
    for head, accumulator in each_head():
        _write_head(k, heads, accumulator, out.row(row) + head * head_size)


def _write_head(k: Kernel, heads: HeadLayout, accumulator: Pointer, out: Pointer) -> None:
    softmax.normalize(k, accumulator, out, heads.head_size)
    if heads.kv_type == "int8":
        int8_heads.rotate(k, out, out, heads.head_size)  # which undoes the values' rotation


def _add_position_bias(
    k: Kernel,
    scores: Pointer,
    num_keys: Value,
    table: F32Array,
    heads: HeadLayout,
    head: Value,
    offset: Value,
) -> None:
    """Adds the bias to one query's scores for a block, whose first key lies `offset` after the query."""
    columns = table.length // heads.num_heads
    biases = table + head * columns + (columns // 2 + offset).max(0).min(columns - KEY_BLOCK)
    with k.loop(0, num_keys, k.lanes) as at:
        (scores + at).store((scores + at).load(k.lanes) + (biases + at).load(k.lanes))


def _split_state(split_states: F32Array, heads: HeadLayout, block: Value, row: Value, head: Value) -> Pointer:
    return split_states.row(block) + (row * heads.num_heads + head) * softmax.state_words(heads.head_size)
