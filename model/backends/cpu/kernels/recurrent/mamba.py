"""The selective scan of Mamba-2.

A head's matrix is kept as S = scale * M, so that a token's decay multiplies one number and not every element:

    scale = scale * exp(step * A)
    M = M + outer(step * x / scale, B)
    y = scale * (M @ C) + D * x

That is two multiply-adds for each element, where the plain form takes three. When the scale grows too small,
it is folded into M and starts again from 1. The scale is saved with M, so the tokens at which that happens
depend on the sequence alone, and not on how it was cut into runs.
"""

from octavo.model.backends.cpu.alignment import ceil_div
from octavo.model.backends.cpu.kernels.kernel import ByteArray, F32Array, I32Array, Kernel
from octavo.model.backends.cpu.kernels.recurrent.runs import each_run
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32
from octavo.model.plan.ops.mamba import MambaSizes

_BLOCK = 32  # tokens that pass through a tile while it is in registers
_MIN_SCALE = 1e-11  # times the least decay that is not zero, this is still a normal float
_ONE_BITS = 0x3F800000
_LINE_FLOATS = 16
_PREFETCH_FLOATS = 1024


def mamba_scan(
    k: Kernel,
    out: F32Array,
    xbc: F32Array,
    dt: F32Array,
    constants: F32Array,
    states: ByteArray,
    runs: I32Array,
    first_runs: I32Array,
    *,
    sizes: MambaSizes,
    min_step: float,
    max_step: float,
) -> None:
    """Runs one head's recurrence over one chunk.

    Shapes: out [rows, heads, head_size]; xbc [rows, xbc_width]; dt [rows, heads]; constants [3, heads], which
        are dt_bias, A and D; states [slots, heads, head_floats].
    Job: one head of one chunk.
    Loops: runs, blocks of tokens, strips of the head's columns, tiles of the strip's rows, tokens.
    """
    head = k.job % sizes.heads
    chunk = k.job // sizes.heads
    scan = _HeadScan(k, out, xbc, dt, constants, head, sizes)
    with (
        each_run(k, states, runs, first_runs, chunk, head * sizes.head_floats, sizes.head_floats) as run,
        k.loop(run.first, run.stop, _BLOCK) as row,
    ):
        tokens = (run.stop - row).min(_BLOCK)
        scan.prepare_steps(row, tokens, min_step, max_step)
        scan.advance(row, tokens, run.state)


class _HeadScan:
    """Emits one head's work on a block of tokens.

    M is stored transposed, in strips of a few vectors of columns: [strips, state_size, strip's width]. So a
    lane is one element of y, which is summed in the order of the rows, and memory is read from end to end.
    """

    def __init__(
        self,
        k: Kernel,
        out: F32Array,
        xbc: F32Array,
        dt: F32Array,
        constants: F32Array,
        head: Value,
        sizes: MambaSizes,
    ) -> None:
        self._k = k
        self._out = out
        self._xbc = xbc
        self._dt = dt
        self._head = head
        self._sizes = sizes
        self._dt_bias, self._a, self._d = (constants + head + n * sizes.heads for n in range(3))
        # A tile takes two thirds of the accumulators, which leaves registers for a token's x and y.
        self._tile_vectors = k.isa.accumulators * 2 // 3
        self._strip_width = max(k.isa.accumulators // 6, 1) * k.lanes
        # For each token of the block:
        self._steps = k.scratch(F32, _BLOCK)
        self._decays = k.scratch(F32, _BLOCK)
        self._scales = k.scratch(F32, _BLOCK)
        self._folded = k.scratch(F32, _BLOCK)  # what M is multiplied by first, which is mostly 1
        self._inputs = k.scratch(F32, _BLOCK * self._strip_width)  # step * x / scale
        self._sums = k.scratch(F32, _BLOCK * self._strip_width)  # M @ C

    def prepare_steps(self, row: Value, tokens: Value, min_step: float, max_step: float) -> None:
        """Computes each token's step and decay."""
        k = self._k
        with k.loop(0, tokens, k.lanes) as first:
            gathered = k.floats(0)
            for lane in range(k.lanes):
                dt = self._dt.row(row + (first + lane).min(tokens - 1)) + self._head
                order = [k.lanes + i if i == lane else i for i in range(k.lanes)]
                gathered = gathered.shuffle(order, dt.broadcast(k.lanes))
            steps = k.softplus(gathered + self._dt_bias.broadcast(k.lanes)).max(min_step).min(max_step)
            (self._steps + first).store(steps)
            (self._decays + first).store(k.exp(steps * self._a.broadcast(k.lanes)))

    def advance(self, row: Value, tokens: Value, state: Pointer) -> None:
        """Takes the state through the tokens, and writes their outputs."""
        sizes = self._sizes
        self._advance_scale(tokens, state + sizes.matrix_floats)
        for column, width in self._k.spans(sizes.head_size, self._strip_width):
            x_column = self._head * sizes.head_size + column
            self._begin_strip(row, tokens, x_column, width)
            tile_rows = self._tile_vectors // ceil_div(width, self._k.lanes)
            for first_row, count in self._k.spans(sizes.state_size, tile_rows):
                self._prefetch_rows(row, tokens, first_row, count, x_column, width)
                at = column * sizes.state_size + first_row * width
                self._advance_tile(row, tokens, state + at, first_row, count, width)
            self._finish_strip(row, tokens, x_column, width)

    def _advance_scale(self, tokens: Value, saved: Pointer) -> None:
        """Follows the scale through the block. That of a new state is 0, and is folded at once."""
        scale = Variable(saved[0])
        with self._k.loop(0, tokens) as token:
            decayed = scale.get() * self._decays[token]
            folds = decayed < _MIN_SCALE
            scale.set(decayed.like(1.0).where(folds, decayed))
            (self._folded + token).store(decayed.where(folds, 1.0))
            (self._scales + token).store(scale.get())
        saved.store(scale.get())

    def _begin_strip(self, row: Value, tokens: Value, x_column: Value, width: int) -> None:
        k = self._k
        with k.loop(0, tokens) as token:
            x = self._xbc.row(row + token) + x_column
            factor = (self._steps[token] / self._scales[token]).splat(k.lanes)
            for at, count in self._vectors(width):
                (self._inputs + token * self._strip_width + at).store(k.load(x + at, count) * factor)
                (self._sums + token * self._strip_width + at).store(k.floats(0))

    def _prefetch_rows(
        self, row: Value, tokens: Value, first: Value, rows: int, x_column: Value, width: int
    ) -> None:
        """Asks for a tile's share of this block's y and the next block's x. All at once, they would stall."""
        start, stop = ((first + n) * _BLOCK // self._sizes.state_size for n in (0, rows))
        with self._k.loop(start, stop.min(tokens)) as token:
            for line in range(0, width, _LINE_FLOATS):
                (self._out.row(row + token) + x_column + line).prefetch()
                (self._xbc.row(row + token + _BLOCK) + x_column + line).prefetch()

    def _advance_tile(
        self, row: Value, tokens: Value, saved: Pointer, first: Value, rows: int, width: int
    ) -> None:
        """Passes the tokens through `rows` rows of a strip, from row `first` on."""
        k = self._k
        sizes = self._sizes
        vectors = self._vectors(width)
        for line in range(0, rows * width, _LINE_FLOATS):
            (saved + line + _PREFETCH_FLOATS).prefetch()
        tile = [
            [Variable(k.load(saved + n * width + at, count)) for at, count in vectors] for n in range(rows)
        ]
        group = self._head // (sizes.heads // sizes.groups)
        b_column = group * sizes.state_size + first + sizes.inner_width
        with k.loop(0, tokens) as token:
            folded = self._folded + token
            with k.if_(folded.cast(I32)[0] < _ONE_BITS):  # as integers, to leave the float units free
                factor = folded.broadcast(k.lanes)
                for elements in tile:
                    for element in elements:
                        element.set(element.get() * factor)
            b_row = self._xbc.row(row + token) + b_column
            c_row = b_row + sizes.groups * sizes.state_size
            (b_row + _LINE_FLOATS).prefetch()  # for later tiles: a block's B and C do not stay in L1
            (c_row + _LINE_FLOATS).prefetch()
            inputs = [(self._inputs + token * self._strip_width + at).load(k.lanes) for at, _ in vectors]
            places = [self._sums + token * self._strip_width + at for at, _ in vectors]
            sums = [place.load(k.lanes) for place in places]
            for n, elements in enumerate(tile):
                b = (b_row + n).broadcast(k.lanes)
                for element, x in zip(elements, inputs, strict=True):
                    element.set(k.multiply_add(x, b, element.get()))
                c = (c_row + n).broadcast(k.lanes)
                sums = [k.multiply_add(e.get(), c, total) for e, total in zip(elements, sums, strict=True)]
            for place, total in zip(places, sums, strict=True):
                place.store(total)
        for n, elements in enumerate(tile):
            for element, (at, count) in zip(elements, vectors, strict=True):
                k.store(saved + n * width + at, element.get(), count)

    def _finish_strip(self, row: Value, tokens: Value, x_column: Value, width: int) -> None:
        k = self._k
        d = self._d.broadcast(k.lanes)
        with k.loop(0, tokens) as token:
            x = self._xbc.row(row + token) + x_column
            y = self._out.row(row + token) + x_column
            scale = (self._scales + token).broadcast(k.lanes)
            for at, count in self._vectors(width):
                total = (self._sums + token * self._strip_width + at).load(k.lanes)
                k.store(y + at, k.multiply_add(total, scale, k.load(x + at, count) * d), count)

    def _vectors(self, width: int) -> list[tuple[int, int]]:
        """Covers a strip's width with (start, count), unrolled."""
        lanes = self._k.lanes
        return [(at, min(lanes, width - at)) for at in range(0, width, lanes)]
