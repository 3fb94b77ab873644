"""Paged attention: softmax(q @ keys.T * scale) @ values, over the pages of each row's sequence.

Keys are taken in blocks of KEY_BLOCK, which start at fixed positions and span several pages. Each block gives
a query a softmax state, and the states are merged in order. A key that a query may not see gets a prob of
exactly zero. So a query's result is the same whichever other queries share its job, and however its blocks
are split among jobs.
"""

from functools import partial
from typing import NamedTuple

from octavo.model.backends.cpu.alignment import CACHE_LINE, ceil_div
from octavo.model.backends.cpu.kernels.attention import softmax
from octavo.model.backends.cpu.kernels.attention.kv_cache import HeadLayout, KVBlock
from octavo.model.backends.cpu.kernels.attention.tiles import Operands, Strip, StripMultiplier, StripRows
from octavo.model.backends.cpu.kernels.kernel import ByteArray, F32Array, I32Array, I64Array, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32, I8
from octavo.model.plan.batch import PAGE_SIZE

KEY_BLOCK = 128
MAX_SPLIT_ROWS = 8  # in a batch whose keys are split among jobs
_JOB_QUERIES = 48
_SCORES_STRIDE = KEY_BLOCK + 16  # an odd number of cache lines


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
    table_starts: I32Array,
    page_tables: I32Array,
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
        [rows]; page_tables has every sequence's page table, end to end; row_ranges [ranges, 2], as
        (first row, rows); job_counts [2], as (jobs for each KV head, splits); sinks [heads];
        position_bias [heads, 2 * reach + 1], with its first and last columns repeated KEY_BLOCK times more.
    Job: one KV head, one range of a sequence's rows, and one split of its blocks of keys. Its queries are
        [rows, queries_per_kv], flattened.
    Loops: blocks of keys. For each block come the scores, each query's softmax, the weighted values, and
        each query's merge.

    With more than one split, as in flash decoding, it leaves each block's states for `merge_splits`.
    """
    head_size = heads.head_size
    state_words = softmax.state_words(head_size)
    jobs_per_head = job_counts[0]
    num_splits = job_counts[1]

    kv_head = k.job // jobs_per_head
    row_range = row_ranges.row(k.job % jobs_per_head // num_splits)
    split = k.job % num_splits
    first_row = row_range[0]
    num_rows = row_range[1]
    is_unsplit = num_splits.equals(1)
    first_position = positions[first_row]
    num_queries = num_rows * heads.queries_per_kv
    chunk_end = chunk_ends[first_row]
    # `merge_splits` reads every block up to the chunk's end, so splits must write them all.
    last_key = params.last_key(first_position + num_rows - 1, chunk_end)
    context_length = (last_key + 1).where(is_unsplit, chunk_end)

    next_job = (k.job + 1).min(jobs_per_head * heads.num_kv_heads - 1)
    next_row = row_ranges.row(next_job % jobs_per_head // num_splits)[0]

    def context_of(row: Value, head: Value, length: Value) -> _Context:
        start = params.first_key(positions[row]) & -PAGE_SIZE if params.sliding_window else None
        return _Context(cache, page_tables + table_starts[row], head, start, length)

    context = context_of(first_row, kv_head, context_length)
    next_context = context_of(next_row, next_job // jobs_per_head, chunk_ends[next_row])
    products = _BlockProducts(k, heads, num_queries, context, next_context)
    accumulators = k.scratch(F32, rows_per_job(heads) * heads.queries_per_kv * state_words)

    def row_and_head(query: Value) -> tuple[Value, Value]:
        row = first_row + query // heads.queries_per_kv
        head = kv_head * heads.queries_per_kv + query % heads.queries_per_kv
        return row, head

    with k.loop(0, num_queries) as query:
        row, head = row_and_head(query)
        for at, count in k.vectors(head_size):
            scaled = k.load(q.row(row) + head * head_size + at, count) * params.scale
            (products.queries + query * state_words + at).store(scaled)
        softmax.clear_state(k, accumulators + query * state_words, head_size, sinks[head] if sinks else None)

    first_block = params.first_block(first_position)
    num_blocks = (context_length + KEY_BLOCK - 1) // KEY_BLOCK - first_block
    split_start = first_block + num_blocks * split // num_splits
    split_stop = first_block + num_blocks * (split + 1) // num_splits
    with k.loop(split_start, split_stop) as block:
        first_key = block * KEY_BLOCK
        num_keys = (context_length - first_key).min(KEY_BLOCK)
        products.compute_scores(first_key, num_keys)
        with k.loop(0, num_queries) as query:
            position = first_position + query // heads.queries_per_kv
            scores = products.scores + query * _SCORES_STRIDE
            state = products.states + query * state_words
            if position_bias:
                _, head = row_and_head(query)
                _add_position_bias(k, scores, num_keys, position_bias, heads, head, first_key - position)
            # These two are counted within the block.
            first_visible = params.first_key(position) - first_key if params.sliding_window else k.index(0)
            last_visible = (params.last_key(position, chunk_end) - first_key).min(num_keys - 1)
            softmax.block_softmax(k, state, scores, num_keys, first_visible, last_visible, params.softcap)
        products.weighted_values(first_key, num_keys)
        with k.loop(0, num_queries) as query:
            state = products.states + query * state_words
            with k.if_(is_unsplit):
                softmax.merge_state(k, accumulators + query * state_words, state, head_size)
            with k.if_(num_splits > 1):
                row, head = row_and_head(query)
                _split_state(split_states, heads, block, row, head).store(state.load(state_words))

    with k.if_(is_unsplit), k.loop(0, num_queries) as query:
        row, head = row_and_head(query)
        softmax.normalize(k, accumulators + query * state_words, out.row(row) + head * head_size, head_size)


def merge_splits(
    k: Kernel,
    out: F32Array,
    split_states: F32Array,
    positions: I32Array,
    chunk_ends: I32Array,
    job_counts: I64Array,
    sinks: F32Array | None,
    *,
    heads: HeadLayout,
    params: AttentionParams,
) -> None:
    """Merges the softmax states that the splits of `attend` left. It does nothing if there was one split.

    Shapes: as in `attend`.
    Job: one row.
    Loops: blocks of keys, in the order in which a single job would merge them, then heads.
    """
    head_size = heads.head_size
    state_words = softmax.state_words(head_size)
    accumulators = k.scratch(F32, heads.num_heads * state_words)
    num_splits = job_counts[1]
    with k.if_(num_splits > 1):
        with k.loop(0, heads.num_heads) as head:
            sink = sinks[head] if sinks else None
            softmax.clear_state(k, accumulators + head * state_words, head_size, sink)
        first_block = params.first_block(positions[k.job])
        end_block = (chunk_ends[k.job] + KEY_BLOCK - 1) // KEY_BLOCK
        with k.loop(first_block, end_block) as block, k.loop(0, heads.num_heads) as head:
            accumulator = accumulators + head * state_words
            state = _split_state(split_states, heads, block, k.job, head)
            softmax.merge_state(k, accumulator, state, head_size)
        with k.loop(0, heads.num_heads) as head:
            accumulator = accumulators + head * state_words
            softmax.normalize(k, accumulator, out.row(k.job) + head * head_size, head_size)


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


class _Context(NamedTuple):
    """One sequence's keys and values, for one KV head."""

    cache: Pointer
    page_table: Pointer
    kv_head: Value
    start: Value | None  # with a window, the first position of the first page that it reaches
    length: Value

    def keys_skipped(self, first_key: Value) -> Value:
        """Counts the keys of a block that lie in pages before the window. Their probs are all zero."""
        return first_key.like(0) if self.start is None else (self.start - first_key).max(0)

    def keys_at(self, k: Kernel, heads: HeadLayout, position: Value) -> KVBlock:
        """Finds the keys of a position's page. Past the end, where scores are masked, it takes the last."""
        page = self.page_table[position.min(self.length - 1) // PAGE_SIZE]
        return KVBlock.of_keys(k, heads, self.cache, page, self.kv_head)


class _BlockProducts:
    """The two matrix products for a block of keys: queries @ keys.T, and probs @ values.

    A decode waits on memory, so each product prefetches what the next one reads, even if that is the next
    job's.
    """

    def __init__(
        self, k: Kernel, heads: HeadLayout, num_queries: Value, context: _Context, next_context: _Context
    ) -> None:
        self._k = k
        self._heads = heads
        self._context = context
        self._next_context = next_context
        self._state_words = softmax.state_words(heads.head_size)
        max_queries = rows_per_job(heads) * heads.queries_per_kv
        self.queries = k.scratch(F32, max_queries * self._state_words)  # scaled, and as far apart as states
        self.states = k.scratch(F32, max_queries * self._state_words)  # of the current block
        self.scores = k.scratch(F32, max_queries * _SCORES_STRIDE)  # the softmax turns them into probs
        max_strip_rows = max(KEY_BLOCK, heads.head_size)
        self._multiplier = StripMultiplier(k, num_queries, heads.queries_per_kv, max_strip_rows)

    def compute_scores(self, first_key: Value, num_keys: Value) -> None:
        """Fills `scores`, [queries, keys]. Loops: strips of keys, tiles of queries, elements of the head."""
        k = self._k
        operands = Operands(self.queries, self._state_words, self.scores, _SCORES_STRIDE)
        for branch in self._multiplier.branches():
            width = branch.max_vectors * k.lanes
            with k.loop(self._context.keys_skipped(first_key) & -width, num_keys, width) as key:
                rows = partial(self._key_rows, first_key + key, branch.max_vectors)
                strip = Strip(rows, k.index(0), k.index(self._heads.head_size), branch.max_vectors, key)
                branch.multiply(operands, strip)

    def weighted_values(self, first_key: Value, num_keys: Value) -> None:
        """Puts probs @ values in `states`. Loops: strips of the head's elements, tiles of queries, keys."""
        k = self._k
        operands = Operands(
            self.scores, _SCORES_STRIDE, self.states + softmax.WEIGHTED_VALUES, self._state_words
        )
        for branch in self._multiplier.branches():
            for first_element, width in k.spans(self._heads.head_size, branch.max_vectors * k.lanes):
                rows = partial(self._value_rows, first_key, num_keys, first_element, width)
                skipped = self._context.keys_skipped(first_key)
                strip = Strip(rows, skipped, num_keys, ceil_div(width, k.lanes), first_element)
                branch.multiply(operands, strip)

    def _key_rows(self, first_key: Value, vectors: int) -> StripRows:
        """Yields each element of some keys, and prefetches their values."""
        k = self._k
        heads = self._heads
        page_starts = range(0, vectors * k.lanes, PAGE_SIZE)
        key_blocks = [self._context.keys_at(k, heads, first_key + at) for at in page_starts]
        value_blocks = [block.value_block() for block in key_blocks]
        bytes_per_row = ceil_div(heads.kv_block_bytes, heads.head_size)
        slots = range(0, PAGE_SIZE, k.lanes)
        for first, count in k.spans(heads.head_size, max(1, CACHE_LINE // bytes_per_row)):
            for block in value_blocks:
                (block.start + first * bytes_per_row).prefetch()
            for i in range(count):
                element = first + i
                yield element, [block.load_keys(element, slot) for block in key_blocks for slot in slots]

    def _value_rows(self, first_key: Value, num_keys: Value, first_element: Value, width: int) -> StripRows:
        """Yields some elements of each value, and prefetches the next block's keys."""
        k = self._k
        heads = self._heads
        element_bytes = heads.kv_block_bytes // (PAGE_SIZE * heads.head_size)  # leaving out any scales
        spans = [(at, min(k.lanes, width - at)) for at in range(0, width, k.lanes)]
        with k.loop(self._context.keys_skipped(first_key), num_keys, PAGE_SIZE) as key:
            block = self._context.keys_at(k, heads, first_key + key).value_block()
            upcoming = self._upcoming_keys(first_key, key) + first_element * (PAGE_SIZE * element_bytes)
            # Slots past the sequence's end hold another's old values, which may not be finite.
            with k.loop(0, (num_keys - key).min(PAGE_SIZE)) as slot:
                for line in range(0, width * element_bytes, CACHE_LINE):
                    (upcoming + slot * (width * element_bytes) + line).prefetch()
                yield key + slot, [block.load_value(slot, first_element + at, count) for at, count in spans]

    def _upcoming_keys(self, first_key: Value, key: Value) -> Pointer:
        """Finds the page with that key of the next block: this job's, or else the next job's first."""
        next_block = first_key + KEY_BLOCK
        own = self._context.keys_at(self._k, self._heads, next_block + key)
        next_start = self._next_context.start
        next_key = key if next_start is None else next_start + key
        next_jobs = self._next_context.keys_at(self._k, self._heads, next_key)
        return Pointer(
            own.start.address.where(next_block < self._context.length, next_jobs.start.address), I8
        )
