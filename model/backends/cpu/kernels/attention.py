"""Paged attention.

Keys are taken in blocks that start at fixed positions. Each block gives a query a part of its softmax, and
the parts are merged in order. A key that a query may not see gets a share of exactly zero. So a query's
result is the same whichever other queries share its job, and however its blocks are shared among jobs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

from octavo.model.backends.cpu.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.ir import F32, I8, I32, I64
from octavo.model.backends.cpu.kernels import softmax
from octavo.model.backends.cpu.kernels.kernel import Array, Kernel
from octavo.model.backends.cpu.kernels.kv_cache import Heads, Sheet
from octavo.model.backends.cpu.panels import CACHE_LINE
from octavo.model.batch import PAGE_SIZE

KEY_BLOCK = 128
SPLIT_ROWS = 8  # the most in a batch whose keys are split among jobs
_JOB_QUERIES = 48
_SCORES_STRIDE = KEY_BLOCK + 16  # an odd number of cache lines

Vectors: TypeAlias = Callable[[], Iterator[tuple[Value, list[Value]]]]  # emits a loop of (number, vectors)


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
    jobs, pieces, size, words = counts[0], counts[1], heads.size, softmax.part_words(heads.size)
    head, run, piece = k.job // jobs, runs.row(k.job % jobs // pieces), k.job % pieces
    first_row, rows, is_whole = run[0], run[1], pieces.equals(1)
    start, count, end = positions[first_row], rows * heads.group, ends[first_row]
    length = (start + rows).where(is_whole, end) if rules.causal else end
    job = _Job(k, heads, cache, pages + tables[first_row], head, length, count)
    wholes = k.scratch(F32, job_rows(heads) * heads.group * words)

    def place(query: Value) -> tuple[Value, Value]:
        return first_row + query // heads.group, head * heads.group + query % heads.group

    with k.loop(0, count) as query:
        row, column = place(query)
        for at, n in k.vectors(size):
            scaled = k.load(q.row(row) + column * size + at, n) * rules.scale
            (job.queries + query * words + at).store(scaled)
        softmax.clear(k, wholes + query * words, size)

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
            softmax.soften(
                k, job.parts + query * words, scores, keys, (seen[0], seen[1].min(keys - 1)), rules.cap
            )
        job.mix(first_key, keys)
        with k.loop(0, count) as query:
            part = job.parts + query * words
            with k.when(is_whole):
                softmax.merge(k, wholes + query * words, part, size)
            with k.when(pieces > 1):
                _part(parts, heads, block, *place(query)).store(part.load(words))

    with k.when(is_whole), k.loop(0, count) as query:
        row, column = place(query)
        softmax.finish(k, wholes + query * words, out.row(row) + column * size, size)


def gather(k: Kernel, heads: Heads, rules: Rules) -> None:
    """A job is one row. It merges the parts that `attend` left, if it left any."""
    out, parts, positions, ends, counts = k.arguments(F32, F32, I32, I32, I64)
    words = softmax.part_words(heads.size)
    wholes = k.scratch(F32, heads.count * words)
    with k.when(counts[1] > 1):
        with k.loop(0, heads.count) as head:
            softmax.clear(k, wholes + head * words, heads.size)
        blocks = rules.first_block(positions[k.job]), (ends[k.job] + KEY_BLOCK - 1) // KEY_BLOCK
        with k.loop(*blocks) as block, k.loop(0, heads.count) as head:
            softmax.merge(k, wholes + head * words, _part(parts, heads, block, k.job, head), heads.size)
        with k.loop(0, heads.count) as head:
            softmax.finish(k, wholes + head * words, out.row(k.job) + head * heads.size, heads.size)


def _part(parts: Array, heads: Heads, block: Value, row: Value, head: Value) -> Pointer:
    """`parts` is [blocks, SPLIT_ROWS, heads, words]."""
    return parts.row(block) + (row * heads.count + head) * softmax.part_words(heads.size)


class _Job:
    """The two products of a block: queries by keys, and shares by values.

    One row's queries read the cache as it lies. More share the work of widening it, a strip at a time.
    """

    def __init__(
        self,
        k: Kernel,
        heads: Heads,
        cache: Pointer,
        table: Pointer,
        head: Value,
        length: Value,
        count: Value,
    ) -> None:
        self._k, self._heads, self._length, self._count = k, heads, length, count
        self._cache, self._table, self._head = cache, table, head
        most, self._words = job_rows(heads) * heads.group, softmax.part_words(heads.size)
        self.queries, self.parts = (k.scratch(F32, most * self._words) for _ in range(2))
        self.scores = k.scratch(F32, most * _SCORES_STRIDE)  # and then shares
        self._strip_vectors = max(2, PAGE_SIZE // k.lanes)
        self._strip = k.scratch(F32, max(KEY_BLOCK, heads.size) * self._strip_vectors * k.lanes)

    def score(self, first_key: Value, keys: Value) -> None:
        k = self._k
        for vectors, multiply in self._ways(self.queries, self._words, self.scores, _SCORES_STRIDE):
            with k.loop(0, keys, vectors * k.lanes) as key:
                multiply(
                    partial(self._keys, first_key + key, vectors),
                    vectors,
                    key,
                    self._k.index(self._heads.size),
                )

    def mix(self, first_key: Value, keys: Value) -> None:
        k, mixed = self._k, self.parts + softmax.MIXED
        for vectors, multiply in self._ways(self.scores, _SCORES_STRIDE, mixed, self._words):
            for first, width in k.spans(self._heads.size, vectors * k.lanes):
                multiply(
                    partial(self._values, first_key, keys, first, width), -(-width // k.lanes), first, keys
                )

    def _ways(
        self, factors: Pointer, factor_stride: int, out: Pointer, out_stride: int
    ) -> Iterator[tuple[int, Callable[[Vectors, int, Value, Value], None]]]:
        """For each way to do out = factors @ source: how many vectors wide it works, and its multiply."""
        k, group, width = self._k, self._heads.group, self._strip_vectors * self._k.lanes

        def tile(source: Vectors, vectors: int, column: Value, first: Value, queries: int) -> None:
            sums = [[Variable(k.floats(0)) for _ in range(vectors)] for _ in range(queries)]
            rows = factors + first * factor_stride
            for number, loaded in source():
                for i, row in enumerate(sums):
                    factor = (rows + number + i * factor_stride).broadcast(k.lanes)
                    for total, vector in zip(row, loaded, strict=True):
                        total.set(k.multiply_add(factor, vector, total.get()))
            for i, row in enumerate(sums):
                for v, total in enumerate(row):
                    (out + (first + i) * out_stride + column + v * k.lanes).store(total.get())

        def directly(source: Vectors, vectors: int, column: Value, depth: Value) -> None:
            tile(source, vectors, column, k.index(0), group)

        def by_strips(source: Vectors, vectors: int, column: Value, depth: Value) -> None:
            def strip() -> Iterator[tuple[Value, list[Value]]]:
                for start, count in k.tiles(0, depth, [4, 1]):
                    for number in (start + i for i in range(count)):
                        at = self._strip + number * width
                        yield number, [(at + v * k.lanes).load(k.lanes) for v in range(vectors)]

            for number, loaded in source():
                for v, vector in enumerate(loaded):
                    (self._strip + number * width + v * k.lanes).store(vector)
            widest = k.isa.accumulators // self._strip_vectors
            for first, queries in k.tiles(0, self._count, sorted({widest, -(-widest // 2), 1}, reverse=True)):
                tile(strip, vectors, column, first, queries)

        fitting = min(8, 1 << (k.isa.accumulators // group).bit_length() >> 1)
        few = group if fitting >= self._strip_vectors else 0
        if few:
            with k.when(self._count <= few):
                yield fitting, directly
        with k.when(self._count > few):
            yield self._strip_vectors, by_strips

    def _keys(self, first_key: Value, vectors: int) -> Iterator[tuple[Value, list[Value]]]:
        """Each element of some keys. Their values, and the keys that come next, are fetched meanwhile."""
        k, heads, span = self._k, self._heads, vectors * self._k.lanes
        sheets = [self._sheet(first_key + at) for at in range(0, span, PAGE_SIZE)]
        upcoming = [sheet.of_values() for sheet in sheets]
        upcoming += [self._sheet(first_key + span + at) for at in range(0, span, PAGE_SIZE)]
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
        k = self._k
        with k.loop(0, keys, PAGE_SIZE) as key:
            sheet = self._sheet(first_key + key).of_values()
            # Slots past the sequence's end hold another's old values, which may not be finite.
            with k.loop(0, (keys - key).min(PAGE_SIZE)) as slot:
                parts = range(0, width, k.lanes)
                yield key + slot, [sheet.value(slot, first + at, min(k.lanes, width - at)) for at in parts]

    def _sheet(self, position: Value) -> Sheet:
        """Of the page that holds a position. Past the end, where scores are masked, it is the last page."""
        page = self._table[position.min(self._length - 1) // PAGE_SIZE]
        return Sheet.of_keys(self._k, self._heads, self._cache, page, self._head)
