"""The microkernel of attention: some queries' rows of floats, times a strip of keys or of values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

from octavo.model.backends.cpu.alignment import ceil_div
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32
from octavo.model.plan.batch import PAGE_SIZE

_MAX_DIRECT_TILES = 3  # each converts the strip anew, so more are slower than converting it once

# Iterating emits a loop over a strip's rows, and yields each row's number and its vectors.
StripRows: TypeAlias = Iterator[tuple[Value, list[Value]]]


class Operands(NamedTuple):
    """Two of the matrices in out = left @ right. Each has a row for each query."""

    left: Pointer
    left_stride: int
    out: Pointer
    out_stride: int


class Strip(NamedTuple):
    """Some columns of the right-hand matrix, which lies in the KV cache."""

    rows: Callable[[], StripRows]
    first_row: Value
    end_row: Value
    vectors: int  # in a row
    first_column: Value


class Branch(NamedTuple):
    """One way to multiply, which suits some numbers of queries."""

    max_vectors: int  # the widest strip that it takes
    multiply: Callable[[Operands, Strip], None]


class StripMultiplier:
    """Multiplies a job's queries, or their probs, by strips of the cache.

    One token's queries read the cache directly. More share the work of converting each strip to float32.
    """

    def __init__(self, k: Kernel, num_queries: Value, queries_per_token: int, max_strip_rows: int) -> None:
        self._k = k
        self._num_queries = num_queries
        self._queries_per_token = queries_per_token
        self._vectors = max(2, PAGE_SIZE // k.lanes)  # of a converted strip: whole pages of keys
        self._converted = k.scratch(F32, max_strip_rows * self._vectors * k.lanes)

    def branches(self) -> Iterator[Branch]:
        """Yields each branch. What the caller emits for one runs only if it suits the number of queries."""
        k = self._k
        queries = self._queries_per_token
        tiles = ceil_div(queries, k.isa.accumulators // self._vectors)
        has_direct = tiles <= _MAX_DIRECT_TILES
        if has_direct:
            tile_size = ceil_div(queries, tiles)
            max_vectors = max(vectors for vectors in (2, 4, 8) if vectors * tile_size <= k.isa.accumulators)
            with k.if_(self._num_queries.equals(queries)):
                yield Branch(max_vectors, partial(self._multiply_direct, tile_size))
        with k.if_(self._num_queries > (queries if has_direct else 0)):
            yield Branch(self._vectors, self._multiply_converted)

    def _multiply_direct(self, tile_size: int, operands: Operands, strip: Strip) -> None:
        for first_query, count in self._k.spans(self._queries_per_token, tile_size):
            self._multiply_tile(operands, strip, first_query, count)

    def _multiply_converted(self, operands: Operands, strip: Strip) -> None:
        k = self._k
        width = self._vectors * k.lanes
        for number, vectors in strip.rows():
            for v, vector in enumerate(vectors):
                (self._converted + number * width + v * k.lanes).store(vector)

        def converted_rows() -> StripRows:
            for start, count in k.tiles(strip.first_row, strip.end_row, [4, 1]):
                for i in range(count):
                    row = self._converted + start * width + i * width
                    yield start + i, [(row + v * k.lanes).load(k.lanes) for v in range(strip.vectors)]

        max_queries = k.isa.accumulators // self._vectors
        tile_sizes = sorted({max_queries, ceil_div(max_queries, 2), 1}, reverse=True)
        for first_query, count in k.tiles(0, self._num_queries, tile_sizes):
            self._multiply_tile(operands, strip._replace(rows=converted_rows), first_query, count)

    def _multiply_tile(self, operands: Operands, strip: Strip, first_query: Value, num_queries: int) -> None:
        """Multiplies some queries by the strip, with all their sums in registers as [query][vector]."""
        k = self._k
        left = operands.left + first_query * operands.left_stride
        sums = [[Variable(k.floats(0)) for _ in range(strip.vectors)] for _ in range(num_queries)]
        for number, vectors in strip.rows():
            for query, row in enumerate(sums):
                factor = (left + number + query * operands.left_stride).broadcast(k.lanes)
                for total, vector in zip(row, vectors, strict=True):
                    total.set(k.multiply_add(factor, vector, total.get()))
        out = operands.out + first_query * operands.out_stride + strip.first_column
        for query, row in enumerate(sums):
            for v, total in enumerate(row):
                (out + (query * operands.out_stride + v * k.lanes)).store(total.get())
