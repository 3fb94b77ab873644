"""Matrix multiplication (GEMM and GEMV). This file cuts it into jobs, slabs and tiles; `tiles` does the sums.

A panel is as many rows of the weights as a vector has lanes, and a group is a few panels (see `panels.py`).
A slab is as many columns of a group as fit the L1 cache once unpacked. A tile is the panels and tokens whose
sums are held in registers together.
"""

from collections.abc import Callable, Iterator
from itertools import product

from octavo.model.backends.cpu.alignment import CACHE_LINE
from octavo.model.backends.cpu.kernels.float_tiles import FloatTiles
from octavo.model.backends.cpu.kernels.kernel import Array, ByteArray, F32Array, I32Array, I64Array, Kernel
from octavo.model.backends.cpu.kernels.tiles import IntegerTiles, Tile
from octavo.model.backends.cpu.kernels.unpack import Group
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32
from octavo.model.backends.cpu.panels import PanelLayout

# Whole tiles of any size, and few enough that their inputs stay in L2 while the weights stream past.
JOB_TOKENS = 144


def matmul(
    k: Kernel,
    out: F32Array,
    x: F32Array,
    weights: ByteArray,
    num_rows: I64Array,
    bias: F32Array | None,
    *,
    layout: PanelLayout,
) -> None:
    """Computes out = x @ weights.T + bias.

    Shapes: out [rows, groups * group_rows]; x [rows, columns], or the records that `quantize` made of it if
        the weights are quantized; weights [groups, panels, bytes]; num_rows [1]; bias [out's width].
    Job: one group for up to JOB_TOKENS rows. Consecutive jobs take consecutive groups.
    Loops: slabs, tiles of tokens, tiles of panels, columns. With few rows there are no slabs.
    """
    group = k.job % weights.length
    first_row = k.job // weights.length * JOB_TOKENS
    end_row = num_rows[0].min(first_row + JOB_TOKENS)
    first_column = group * layout.group_rows
    _multiply_group(k, layout, Group(weights, group), x.row, out, first_row, end_row, first_column, bias)


def expert_matmul(
    k: Kernel,
    out: F32Array,
    x: F32Array,
    weights: ByteArray,
    tasks: I32Array,
    source_rows: I32Array | None,
    bias: F32Array | None,
    *,
    layout: PanelLayout,
    groups_per_expert: int,
) -> None:
    """Multiplies each expert's rows by that expert's weights: a grouped GEMM.

    Shapes: out [routes, groups_per_expert * group_rows], sorted by expert; x as for `matmul`;
        weights [experts * groups_per_expert, ...]; tasks [tasks, 3], as (expert, first row, end row);
        source_rows [routes], each route's row of x, or None if x is sorted too; bias [experts, out's width].
    Job: one group for one task.
    Loops: as in `matmul`.
    """
    task = tasks.row(k.job // groups_per_expert)
    group = k.job % groups_per_expert
    panels = Group(weights, task[0] * groups_per_expert + group)
    own_bias = bias.row(task[0]) if bias else None

    def input_row(route: Value) -> Pointer:
        return x.row(source_rows[route] if source_rows else route)

    _multiply_group(k, layout, panels, input_row, out, task[1], task[2], group * layout.group_rows, own_bias)


def _multiply_group(
    k: Kernel,
    layout: PanelLayout,
    group: Group,
    input_row: Callable[[Value], Pointer],
    out: Array,
    first_row: Value,
    end_row: Value,
    first_column: Value,
    bias: Pointer | None,
) -> None:
    """Multiplies some rows of the input by one group of panels.

    A few rows read the packed weights directly. More share the work of unpacking them, a slab at a time.
    """
    num_rows = end_row - first_row
    microkernel = FloatTiles if layout.type.is_float else IntegerTiles
    tiles = microkernel(k, layout, group, num_rows)
    width = layout.group_rows
    accumulators = k.scratch(F32, JOB_TOKENS * width)  # [rows, panels, lanes]
    with k.loop(0, num_rows * width, k.lanes) as at:
        (accumulators + at).store(k.floats(0))

    def each_tile(sizes: dict[int, int]) -> Iterator[Tile]:
        """Emits the loops that cover the job with tiles of these sizes, {tokens: panels}."""
        for row, tokens in k.tiles(0, num_rows, list(sizes)):
            inputs = [input_row(first_row + row + t) for t in range(tokens)]
            for t, column in product(range(tokens), range(0, width, CACHE_LINE // 4)):
                # Otherwise the job's end would wait for all these lines at once.
                (out.row(first_row + row + t) + first_column + column).prefetch()
            with k.loop(0, k.isa.group_panels, sizes[tokens]) as panel:
                own_accumulators = accumulators + row * width + panel * k.lanes
                yield Tile(panel, sizes[tokens], inputs, own_accumulators)

    with k.if_(num_rows <= tiles.max_direct_rows):
        for tile in each_tile(tiles.direct_sizes):
            tiles.accumulate_direct(tile)
    steps = tiles.steps_at_once()
    with k.if_(num_rows > tiles.max_direct_rows), k.loop(0, tiles.steps, steps) as start:
        stop = (start + steps).min(tiles.steps)
        tiles.unpack_slab(start, stop)
        for tile in each_tile(tiles.slab_sizes):
            tiles.accumulate_slab(tile, start, stop)

    with k.loop(0, num_rows) as row:
        for column in range(0, width, k.lanes):
            value = (accumulators + row * width + column).load(k.lanes)
            if bias:
                value += (bias + first_column + column).load(k.lanes)
            (out.row(first_row + row) + first_column + column).store(value)
