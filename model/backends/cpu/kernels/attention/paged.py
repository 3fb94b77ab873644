"""Paged attention.

Keys are taken in blocks that start at fixed positions. Each block gives a query a part of its softmax, and
the parts are merged in order. A key that a query may not see gets a share of exactly zero. So a query's
result is the same whichever other queries share its job, and however its blocks are shared among jobs.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from octavo.model.backends.cpu.kernels.attention import softmax as attention_parts
from octavo.model.backends.cpu.kernels.attention.kv_cache import Heads, Sheet
from octavo.model.backends.cpu.kernels.attention.tiles import Multiplier, Product, Strip
from octavo.model.backends.cpu.kernels.kernel import Array, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32, I8, I32, I64
from octavo.model.backends.cpu.panels import CACHE_LINE
from octavo.model.plan.batch import PAGE_SIZE

KEY_BLOCK = 128
SPLIT_ROWS = 8  # the most in a batch whose keys are split among jobs
_JOB_QUERIES = 48
_SCORES_STRIDE = KEY_BLOCK + 16  # an odd number of cache lines


class Rules(NamedTuple):
    scale: float
    window: int | None
    cap: float | None
    causal: bool

    def first_block(self, position: Value) -> Value:
        return (position + 1 - self.window).max(0) // KEY_BLOCK if self.window else position.like(0)


def job_rows(heads: Heads) -> int:
    return max(1, _JOB_QUERIES // heads.group)


def attend(k: Kernel, heads: Heads, rules: Rules) -> None:
    """A job is one KV head for a run of one sequence's rows. Its queries are [rows, group], flattened.

    With more than one piece, it takes only its piece of the blocks, and leaves their parts to `gather`.
    """
    out, q, cache, parts, positions, ends, tables, pages, runs, counts = k.arguments(
        F32, F32, I8, F32, *[I32] * 5, I64
    )
    jobs, pieces, size, words = counts[0], counts[1], heads.size, attention_parts.part_words(heads.size)
    head, run, piece = k.job // jobs, runs.row(k.job % jobs // pieces), k.job % pieces
    first_row, rows, is_whole = run[0], run[1], pieces.equals(1)
    start, count, end = positions[first_row], rows * heads.group, ends[first_row]
    length = (start + rows).where(is_whole, end) if rules.causal else end
    next_job = (k.job + 1).min(jobs * heads.kv_count - 1)
    next_row = runs.row(next_job % jobs // pieces)[0]
    context = _Context(cache, pages + tables[first_row], head, length)
    job = _Job(
        k, heads, count, context, _Context(cache, pages + tables[next_row], next_job // jobs, ends[next_row])
    )
    wholes = k.scratch(F32, job_rows(heads) * heads.group * words)

    def place(query: Value) -> tuple[Value, Value]:
        return first_row + query // heads.group, head * heads.group + query % heads.group

    with k.loop(0, count) as query:
        row, column = place(query)
        for at, n in k.vectors(size):
            scaled = k.load(q.row(row) + column * size + at, n) * rules.scale
            (job.queries + query * words + at).store(scaled)
        attention_parts.clear(k, wholes + query * words, size)

    first = rules.first_block(start)
    blocks = (length + KEY_BLOCK - 1) // KEY_BLOCK - first
    with k.loop(first + blocks * piece // pieces, first + blocks * (piece + 1) // pieces) as block:
        first_key = block * KEY_BLOCK
        keys = (length - first_key).min(KEY_BLOCK)
        job.score(first_key, keys)
        with k.loop(0, count) as query:
            own = start + query // heads.group - first_key
            seen = own + 1 - rules.window if rules.window else k.index(0), own if rules.causal else keys - 1
            scores = job.scores + query * _SCORES_STRIDE
            attention_parts.soften(
                k, job.parts + query * words, scores, keys, (seen[0], seen[1].min(keys - 1)), rules.cap
            )
        job.mix(first_key, keys)
        with k.loop(0, count) as query:
            part = job.parts + query * words
            with k.when(is_whole):
                attention_parts.merge(k, wholes + query * words, part, size)
            with k.when(pieces > 1):
                _part(parts, heads, block, *place(query)).store(part.load(words))

    with k.when(is_whole), k.loop(0, count) as query:
        row, column = place(query)
        attention_parts.finish(k, wholes + query * words, out.row(row) + column * size, size)


def gather(k: Kernel, heads: Heads, rules: Rules) -> None:
    """A job is one row. It merges the parts that `attend` left, if it left any."""
    out, parts, positions, ends, counts = k.arguments(F32, F32, I32, I32, I64)
    words = attention_parts.part_words(heads.size)
    wholes = k.scratch(F32, heads.count * words)
    with k.when(counts[1] > 1):
        with k.loop(0, heads.count) as head:
            attention_parts.clear(k, wholes + head * words, heads.size)
        blocks = rules.first_block(positions[k.job]), (ends[k.job] + KEY_BLOCK - 1) // KEY_BLOCK
        with k.loop(*blocks) as block, k.loop(0, heads.count) as head:
            attention_parts.merge(
                k, wholes + head * words, _part(parts, heads, block, k.job, head), heads.size
            )
        with k.loop(0, heads.count) as head:
            attention_parts.finish(k, wholes + head * words, out.row(k.job) + head * heads.size, heads.size)


def _part(parts: Array, heads: Heads, block: Value, row: Value, head: Value) -> Pointer:
    """`parts` is [blocks, SPLIT_ROWS, heads, words]."""
    return parts.row(block) + (row * heads.count + head) * attention_parts.part_words(heads.size)


class _Context(NamedTuple):
    """One sequence's keys and values, for one KV head."""

    cache: Pointer
    table: Pointer
    head: Value
    length: Value

    def sheet(self, k: Kernel, heads: Heads, position: Value) -> Sheet:
        """Of the page that holds a position. Past the end, where scores are masked, it is the last page."""
        page = self.table[position.min(self.length - 1) // PAGE_SIZE]
        return Sheet.of_keys(k, heads, self.cache, page, self.head)


class _Job:
    """The two products of a block: queries by keys, and shares by values.

    A decode waits on memory, so each product fetches what the next one reads, even if that is the next job's.
    """

    def __init__(self, k: Kernel, heads: Heads, count: Value, context: _Context, following: _Context) -> None:
        self._k, self._heads, self._context, self._following = k, heads, context, following
        most, self._words = job_rows(heads) * heads.group, attention_parts.part_words(heads.size)
        self.queries, self.parts = (k.scratch(F32, most * self._words) for _ in range(2))
        self.scores = k.scratch(F32, most * _SCORES_STRIDE)  # and then shares
        self._multiplier = Multiplier(k, count, heads.group, depth=max(KEY_BLOCK, heads.size))

    def score(self, first_key: Value, keys: Value) -> None:
        k, product = self._k, Product(self.queries, self._words, self.scores, _SCORES_STRIDE)
        for way in self._multiplier.ways():
            with k.loop(0, keys, way.vectors * k.lanes) as key:
                source = partial(self._keys, first_key + key, way.vectors)
                way.multiply(product, Strip(source, k.index(self._heads.size), way.vectors, key))

    def mix(self, first_key: Value, keys: Value) -> None:
        k, mixed = self._k, self.parts + attention_parts.MIXED
        product = Product(self.scores, _SCORES_STRIDE, mixed, self._words)
        for way in self._multiplier.ways():
            for first, width in k.spans(self._heads.size, way.vectors * k.lanes):
                source = partial(self._values, first_key, keys, first, width)
                way.multiply(product, Strip(source, keys, -(-width // k.lanes), first))

    def _keys(self, first_key: Value, vectors: int) -> Iterator[tuple[Value, list[Value]]]:
        """Each element of some keys."""
        k, heads, span = self._k, self._heads, vectors * self._k.lanes
        sheets = [self._context.sheet(k, heads, first_key + at) for at in range(0, span, PAGE_SIZE)]
        upcoming = [sheet.of_values() for sheet in sheets]
        pace = -(-heads.sheet_bytes // heads.size)
        for first, count in k.spans(heads.size, max(1, CACHE_LINE // pace)):
            for sheet in upcoming:
                (sheet.start + first * pace).prefetch()
            for element in (first + i for i in range(count)):
                yield (
                    element,
                    [sheet.keys(element, at) for sheet in sheets for at in range(0, PAGE_SIZE, k.lanes)],
                )

    def _values(
        self, first_key: Value, keys: Value, first: Value, width: int
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Some elements of each value."""
        k, heads = self._k, self._heads
        pace = heads.sheet_bytes // (PAGE_SIZE * heads.size)  # bytes for an element, leaving out any scales
        with k.loop(0, keys, PAGE_SIZE) as key:
            sheet = self._context.sheet(k, heads, first_key + key).of_values()
            upcoming = self._upcoming_keys(first_key, key) + first * (PAGE_SIZE * pace)
            # Slots past the sequence's end hold another's old values, which may not be finite.
            with k.loop(0, (keys - key).min(PAGE_SIZE)) as slot:
                for line in range(0, width * pace, CACHE_LINE):
                    (upcoming + slot * (width * pace) + line).prefetch()
                parts = range(0, width, k.lanes)
                yield key + slot, [sheet.value(slot, first + at, min(k.lanes, width - at)) for at in parts]

    def _upcoming_keys(self, first_key: Value, key: Value) -> Pointer:
        """The sheet with that key of the next block."""
        k, next_key = self._k, first_key + KEY_BLOCK
        own, others = (
            self._context.sheet(k, self._heads, next_key + key),
            self._following.sheet(k, self._heads, key),
        )
        return Pointer(own.start.address.where(next_key < self._context.length, others.start.address), I8)
