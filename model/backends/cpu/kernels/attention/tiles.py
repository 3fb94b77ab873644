"""The inner loops of attention: some queries' rows of floats, times a strip of keys or of values."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32
from octavo.model.plan.batch import PAGE_SIZE


class Product(NamedTuple):
    """out = factors @ strips. Each has a row for each query."""

    factors: Pointer
    factor_stride: int
    out: Pointer
    out_stride: int


class Strip(NamedTuple):
    """Some columns of the right-hand matrix."""

    rows: Callable[[], Iterator[tuple[Value, list[Value]]]]  # emits a loop of (number, vectors)
    depth: Value  # how many rows
    vectors: int  # in a row
    first_column: Value


class Way(NamedTuple):
    vectors: int  # the widest strip that it takes
    multiply: Callable[[Product, Strip], None]


class Multiplier:
    """One token's queries read the cache as it lies. More share the work of widening each strip."""

    def __init__(self, k: Kernel, queries: Value, group: int, depth: int) -> None:
        """A token has `group` queries, and no strip is deeper than `depth`."""
        self._k, self._queries, self._group = k, queries, group
        self._vectors = max(2, PAGE_SIZE // k.lanes)  # of a widened strip: whole pages of keys
        self._widened = k.scratch(F32, depth * self._vectors * k.lanes)

    def ways(self) -> Iterator[Way]:
        """What the caller emits for a way runs only if that way suits the number of queries."""
        fitting = [n for n in (8, 4, 2) if n >= self._vectors and n * self._group <= self._k.isa.accumulators]
        if fitting:
            with self._k.when(self._queries.equals(self._group)):
                yield Way(fitting[0], self._directly)
        with self._k.when(self._queries > (self._group if fitting else 0)):
            yield Way(self._vectors, self._widening_once)

    def _directly(self, product: Product, strip: Strip) -> None:
        self._tile(product, strip, self._k.index(0), self._group)

    def _widening_once(self, product: Product, strip: Strip) -> None:
        k, width = self._k, self._vectors * self._k.lanes
        for number, loaded in strip.rows():
            for v, vector in enumerate(loaded):
                (self._widened + number * width + v * k.lanes).store(vector)

        def rows() -> Iterator[tuple[Value, list[Value]]]:
            for start, count in k.tiles(0, strip.depth, [4, 1]):
                for i in range(count):
                    row = self._widened + start * width + i * width
                    yield start + i, [(row + v * k.lanes).load(k.lanes) for v in range(strip.vectors)]

        widest = k.isa.accumulators // self._vectors
        for first, queries in k.tiles(0, self._queries, sorted({widest, -(-widest // 2), 1}, reverse=True)):
            self._tile(product, strip._replace(rows=rows), first, queries)

    def _tile(self, product: Product, strip: Strip, first: Value, queries: int) -> None:
        k, factors = self._k, product.factors + first * product.factor_stride
        sums = [[Variable(k.floats(0)) for _ in range(strip.vectors)] for _ in range(queries)]
        for number, loaded in strip.rows():
            for i, row in enumerate(sums):
                factor = (factors + number + i * product.factor_stride).broadcast(k.lanes)
                for total, vector in zip(row, loaded, strict=True):
                    total.set(k.multiply_add(factor, vector, total.get()))
        out = product.out + first * product.out_stride + strip.first_column
        for i, row in enumerate(sums):
            for v, total in enumerate(row):
                (out + (i * product.out_stride + v * k.lanes)).store(total.get())
