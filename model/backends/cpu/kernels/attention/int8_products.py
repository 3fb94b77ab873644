"""Attention's two matrix products in integers, over a cache in int8, and the softmax between them.

`model/plan/int8_attention.py` defines the arithmetic. The sums of integers are exact, and the floats between
them take the same steps whatever the tile, so a query's bits do not depend on the others in its job.
"""

import math
from collections.abc import Iterator

from octavo.model.backends.cpu.alignment import CACHE_LINE
from octavo.model.backends.cpu.isa.instruction_set import DotStep, Grid
from octavo.model.backends.cpu.kernels.attention import int8_heads, softmax
from octavo.model.backends.cpu.kernels.attention.int8_heads import WIDTH, folded, largest, total
from octavo.model.backends.cpu.kernels.attention.key_blocks import SCORES_STRIDE, Context
from octavo.model.backends.cpu.kernels.attention.kv_cache import HeadLayout
from octavo.model.backends.cpu.kernels.kernel import ROUNDER, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I8, I32, I64, vector
from octavo.model.plan.batch import PAGE_SIZE
from octavo.model.plan.int8_attention import KEY_BLOCK, PROB_FOUR, TINY

_QUAD_ORDER = (0, 2, 1, 3)  # of sixteen bytes. Each two steps then sum the fours whose range is limited.
# 2**x from -1/2 to 1/2, highest power first. It is within 3e-6, and exactly 1 at 0.
_EXP2_SERIES = (0.00958285, 0.05590643, 0.24024099, 0.69312419, 1.0)


class Int8Products:
    """Computes a block's states for a job's queries. It has the methods of `FloatProducts`."""

    def __init__(
        self,
        k: Kernel,
        heads: HeadLayout,
        num_queries: Value,
        max_queries: int,
        context: Context,
        next_context: Context,
    ) -> None:
        self._k = k
        self._heads = heads
        self._num_queries = num_queries
        self._context = context
        self._next_context = next_context
        self._state_words = softmax.state_words(heads.head_size)
        self.states = k.scratch(F32, max_queries * self._state_words)  # of the current block
        self.scores = k.scratch(F32, max_queries * SCORES_STRIDE)
        self._queries = k.scratch(I8, max_queries * heads.head_size)
        self._query_offsets = k.scratch(F32, max_queries)
        self._query_steps = k.scratch(F32, max_queries)
        self._probs = k.scratch(I8, max_queries * KEY_BLOCK)
        self._prob_steps = k.scratch(F32, max_queries)
        self._value_blocks = k.scratch(I64, KEY_BLOCK // PAGE_SIZE)  # their addresses
        self._value_scales = k.scratch(F32, KEY_BLOCK)
        # A tile is some queries by a strip, which is whole pages of keys or some elements of the values.
        self._strip_width = k.lanes * (2 if k.lanes == 8 else 4)
        # The softmax takes a run of keys at a time. One register's steps would each wait for the one before.
        self._run = 8 * k.lanes
        most = max(k.isa.tiles)
        self._tile_sizes = sorted({most, heads.queries_per_kv % most or 1, 1}, reverse=True)

    def set_query(self, query: Value, source: Pointer, scale: float) -> None:
        size = self._heads.head_size
        offset, step = int8_heads.round_query(self._k, self._queries + query * size, source, size)
        (self._query_offsets + query).store(offset)
        (self._query_steps + query).store(step * scale)

    def compute_scores(self, first_key: Value, num_keys: Value) -> None:
        """Fills `scores`, [queries, keys]. Loops: strips of keys, tiles of queries, elements of the head."""
        k = self._k
        size = self._heads.head_size
        width = self._strip_width
        with k.loop(self._context.keys_skipped(first_key) & -width, num_keys, width) as key:
            starts = range(0, width, PAGE_SIZE)
            blocks = [self._context.keys_at(k, self._heads, first_key + key + at) for at in starts]
            for block in blocks:
                with k.loop(0, self._heads.kv_block_bytes, 2 * CACHE_LINE) as line:
                    (block.value_block().start + line).prefetch()
                    (block.value_block().start + line + CACHE_LINE).prefetch()
            columns = [(block.start, slot) for block in blocks for slot in range(0, PAGE_SIZE, k.lanes)]
            for first, count in k.tiles(0, self._num_queries, self._tile_sizes):
                tile = _Tile(k, self._queries + first * size, size, count, len(columns))
                with k.loop(0, size, WIDTH) as at:
                    tile.add(at, [start + at * PAGE_SIZE + 4 * slot for start, slot in columns], PAGE_SIZE)
                for v, (start, slot) in enumerate(columns):
                    scales = (int8_heads.scales_of(start, size) + slot).load(k.lanes)
                    sums = (int8_heads.sums_of(start, size) + slot).load(k.lanes)
                    for i, dot in enumerate(tile.sums()[v]):
                        offset = (self._query_offsets + first + i).broadcast(k.lanes)
                        step = (self._query_steps + first + i).broadcast(k.lanes)
                        out = self.scores + first * SCORES_STRIDE + key + (i * SCORES_STRIDE + v * k.lanes)
                        out.store(k.multiply_add(offset, sums, dot.to(F32)) * scales * step)

    def softmax(self, query: Value, num_keys: Value, visible: tuple[Value, Value], cap: float | None) -> None:
        """Masks a query's scores and finds their maximum. `weighted_values` does the rest."""
        k = self._k
        scores = self.scores + query * SCORES_STRIDE
        softmax.cap_and_mask(k, scores, self._padded(num_keys), *visible, cap)
        maxima = Variable(k.floats(softmax.LOWEST_SCORE))
        for at in self._runs(num_keys):
            maxima.set(maxima.get().max(folded((scores + at).load(self._run), Value.max, k.lanes)))
        (self.states + query * self._state_words + softmax.MAX_SCORE).store(largest(maxima.get()))

    def weighted_values(self, first_key: Value, num_keys: Value) -> None:
        """Puts probs @ values in `states`.

        Loops: queries, for the exponentials; queries again, to round them; then strips of the head's
            elements, tiles of queries, and pages. In one loop, a query would be too long a chain of
            dependent instructions to overlap with the next.
        """
        k = self._k
        size = self._heads.head_size
        skipped = self._context.keys_skipped(first_key)
        self._find_values(first_key, skipped, num_keys)
        with k.loop(0, self._num_queries) as query:
            self._exponentiate(query, num_keys)
        with k.loop(0, self._num_queries) as query:
            self._round_probs(query, num_keys)
        for element, width in k.spans(size, self._strip_width):
            self._prefetch_keys(first_key, element, width)
            columns = range(0, width, k.lanes)
            for first, count in k.tiles(0, self._num_queries, self._tile_sizes):
                tile = _Tile(k, self._probs + first * KEY_BLOCK, KEY_BLOCK, count, len(columns))
                with k.loop(skipped, num_keys, PAGE_SIZE) as key:
                    values = Pointer(self._value_blocks[key // PAGE_SIZE], I8) + element * 4
                    tile.add(key, [values + 4 * at for at in columns], size)
                out = self.states + first * self._state_words + element + softmax.WEIGHTED_VALUES
                for at, dots in zip(columns, tile.sums(), strict=True):
                    for i, dot in enumerate(dots):
                        step = (self._prob_steps + first + i).broadcast(k.lanes)
                        (out + (i * self._state_words + at)).store(dot.to(F32) * step)

    def _padded(self, num_keys: Value) -> Value:
        return num_keys + (self._run - 1) & -self._run

    def _runs(self, num_keys: Value) -> Iterator[Value]:
        with self._k.loop(0, num_keys, self._run) as at:
            yield at

    def _find_values(self, first_key: Value, skipped: Value, num_keys: Value) -> None:
        """Notes each page's address and scales. A slot that is not the sequence's may hold any bits."""
        k = self._k
        with k.loop(0, self._padded(num_keys), PAGE_SIZE) as key:
            block = self._context.keys_at(k, self._heads, first_key + key.max(skipped)).value_block()
            (self._value_blocks + key // PAGE_SIZE).store(block.start.address)
            for slot in range(0, PAGE_SIZE, k.lanes):
                scales = (int8_heads.scales_of(block.start, self._heads.head_size) + slot).load(k.lanes)
                is_own = k.arange(key.max(skipped) + slot) < num_keys.to(I32).splat(k.lanes)
                (self._value_scales + key + slot).store(scales.where(is_own, 0))

    def _exponentiate(self, query: Value, num_keys: Value) -> None:
        """Replaces each score by its prob times its value's scale, and notes the largest four of those."""
        k = self._k
        scores = self.scores + query * SCORES_STRIDE
        state = self.states + query * self._state_words
        max_score = (state + softmax.MAX_SCORE).broadcast(self._run)
        sums = Variable(k.floats(0))
        fours = Variable(k.floats(TINY))
        for at in self._runs(num_keys):
            probs = _short_exp(k, (scores + at).load(self._run) - max_score)
            scaled = probs * (self._value_scales + at).load(self._run)
            (scores + at).store(scaled)
            sums.set(sums.get() + folded(probs, Value.__add__, k.lanes))
            fours.set(fours.get().max(folded(int8_heads.sums_of_fours(scaled), Value.max, k.lanes)))
        (state + softmax.PROB_SUM).store(total(sums.get()))
        (self._prob_steps + query).store(largest(fours.get()) * (1 / PROB_FOUR))

    def _round_probs(self, query: Value, num_keys: Value) -> None:
        k = self._k
        step = self._prob_steps[query]
        inverse = (step.like(1) / step).splat(self._run)
        for at in self._runs(num_keys):
            probs = (self.scores + query * SCORES_STRIDE + at).load(self._run)
            levels = k.multiply_add(probs, inverse, ROUNDER)
            (self._probs + query * KEY_BLOCK + at).store(levels.view(I32).to(I8))

    def _prefetch_keys(self, first_key: Value, element: Value, width: int) -> None:
        """Asks for a strip's share of the next block's keys, since a decode waits on memory."""
        k = self._k
        with k.loop(0, KEY_BLOCK, PAGE_SIZE) as key:
            keys = self._context.upcoming_keys(k, self._heads, first_key, key, self._next_context)
            for line in range(0, (width + 8) * PAGE_SIZE, CACHE_LINE):
                (keys + element * PAGE_SIZE + line).prefetch()


class _Tile:
    """The int32 sums of some queries' rows of unsigned bytes, times some vectors of the cache."""

    def __init__(self, k: Kernel, rows: Pointer, stride: int, num_rows: int, vectors: int) -> None:
        self._k = k
        self._rows = [rows + i * stride for i in range(num_rows)]
        zeros = k.constant(vector(I32, k.lanes), 0)
        self._sums = [[Variable(zeros) for _ in self._rows] for _ in range(vectors)]

    def add(self, at: Value, columns: list[Pointer], quad_stride: int) -> None:
        """Adds the products of the rows' sixteen bytes from `at`. `quad_stride` counts quads."""
        k = self._k
        inputs = [(row + at).cast(I32) for row in self._rows]
        steps = (
            DotStep([(each.cast(I32) + quad * quad_stride).load(k.lanes) for each in columns], inputs, quad)
            for quad in _QUAD_ORDER
        )
        for variables, sums in zip(self._sums, k.isa.unsigned_dot(self.sums(), steps), strict=True):
            for variable, value in zip(variables, sums, strict=True):
                variable.set(value)

    def sums(self) -> Grid:
        return [[each.get() for each in row] for row in self._sums]


def _short_exp(k: Kernel, x: Value) -> Value:
    """Computes exp(x) for x up to 0, closely enough for a prob that becomes a byte. NaN stays NaN.

    It gives 0 below -40, so that products with it stay clear of subnormal numbers, which are slow.
    """
    exponent = k.multiply_add(x, math.log2(math.e), ROUNDER + 127)  # its low bits are a float's exponent
    rest = k.multiply_add(x, math.log2(math.e), x.like(ROUNDER + 127) - exponent)
    series = x.like(_EXP2_SERIES[0])
    for coefficient in _EXP2_SERIES[1:]:
        series = k.multiply_add(series, rest, coefficient)
    return x.like(0).where(x < -40.0, series * (exponent.view(I32) << 23).view(F32))
