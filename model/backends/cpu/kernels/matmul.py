"""out = x @ weights.T + bias. This file cuts it into jobs, slabs and tiles; `tiles` does the arithmetic."""

from collections.abc import Iterator

from octavo.model.backends.cpu.kernels.kernel import Array, Kernel
from octavo.model.backends.cpu.kernels.tiles import FloatTiles, IntegerTiles, Tile
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32, I8, I32, I64
from octavo.model.backends.cpu.panels import PanelLayout

JOB_TOKENS = (
    144  # whole tiles of any size, and few enough that their inputs stay in L2 while the weights stream past
)


def matmul(k: Kernel, layout: PanelLayout, biased: bool) -> None:
    """A job is one group of panels for up to JOB_TOKENS rows. Consecutive jobs take consecutive groups."""
    out, x, groups, row_count, *bias = k.arguments(F32, F32, I8, I64, *[F32] * biased)
    group, first_row = k.job % groups.length, k.job // groups.length * JOB_TOKENS
    end_row, first_column = row_count[0].min(first_row + JOB_TOKENS), group * layout.group_rows
    _multiply(k, layout, groups.row(group), x, out, (first_row, end_row), first_column, *bias)


def expert_matmul(k: Kernel, layout: PanelLayout, groups_each: int) -> None:
    """A job is one group of panels for one task: an expert, and the first and the end of some of its rows."""
    out, x, groups, tasks = k.arguments(F32, F32, I8, I32)
    task, group = tasks.row(k.job // groups_each), k.job % groups_each
    weights = groups.row(task[0] * groups_each + group)
    _multiply(k, layout, weights, x, out, (task[1], task[2]), group * layout.group_rows)


def _multiply(
    k: Kernel,
    layout: PanelLayout,
    group: Pointer,
    x: Array,
    out: Array,
    rows: tuple[Value, Value],
    first_column: Value,
    bias: Array | None = None,
) -> None:
    """A few rows read the weights as they lie. More share the work of unpacking them, a slab at a time."""
    tiles = (FloatTiles if layout.type.is_float else IntegerTiles)(k, layout, group)
    first_row, count, width = rows[0], rows[1] - rows[0], layout.group_rows
    totals = k.scratch(F32, JOB_TOKENS * width)  # [rows, panels, lanes]
    with k.loop(0, count * width, k.lanes) as at:
        (totals + at).store(k.floats(0))

    def cover(heights: dict[int, int]) -> Iterator[Tile]:
        for row, tokens in k.tiles(0, count, list(heights)):
            inputs = [x.row(first_row + row + t) for t in range(tokens)]
            with k.loop(0, k.isa.group_panels, heights[tokens]) as panel:
                yield Tile(panel, heights[tokens], inputs, totals + row * width + panel * k.lanes)

    if few := 2 * max(tiles.direct_heights, default=0):
        with k.when(count <= few):
            for tile in cover(tiles.direct_heights):
                tiles.add_directly(tile)
    with k.when(count > few), k.loop(0, tiles.steps, tiles.slab_steps) as start:
        stop = (start + tiles.slab_steps).min(tiles.steps)
        tiles.unpack_slab(start, stop)
        for tile in cover(tiles.slab_heights):
            tiles.add_slab(tile, start, stop)

    with k.loop(0, count) as row:
        for column in range(0, width, k.lanes):
            value = (totals + row * width + column).load(k.lanes)
            value = value + (bias + first_column + column).load(k.lanes) if bias else value
            (out.row(first_row + row) + first_column + column).store(value)
