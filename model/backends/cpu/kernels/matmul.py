"""out = x @ weights.T + bias, in tiles of some panels by some tokens."""

from collections.abc import Sequence

from octavo.model.backends.cpu.emit import F32, I8, I32, I64, Pointer, Value, Variable
from octavo.model.backends.cpu.isa.instruction_set import DotStep
from octavo.model.backends.cpu.kernels import quantize, unpack
from octavo.model.backends.cpu.kernels.kernel import Array, Kernel
from octavo.model.backends.cpu.panels import CACHE_LINE, PanelLayout

JOB_TOKENS = 132  # few enough that their inputs stay in L2 while the weights stream past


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
    accumulate = _accumulate_floats if layout.type.is_float else _accumulate_integers
    for row, tokens in k.tiles(*rows, list(k.isa.tiles)):
        height = k.isa.tiles[tokens]
        with k.loop(0, k.isa.group_panels, height) as first_panel:
            panels = [group + (first_panel + p) * layout.panel_bytes for p in range(height)]
            totals = [[Variable(k.floats(0)) for _ in range(tokens)] for _ in panels]
            accumulate(k, layout, panels, [x.row(row + t) for t in range(tokens)], totals)
            for p, panel_totals in enumerate(totals):
                column = first_column + (first_panel + p) * k.lanes
                for t, total in enumerate(panel_totals):
                    value = total.get() + (bias + column).load(k.lanes) if bias else total.get()
                    (out.row(row + t) + column).store(value)


def _accumulate_floats(
    k: Kernel, layout: PanelLayout, panels: list[Pointer], rows: list[Pointer], totals: list[list[Variable]]
) -> None:
    for start, count in k.spans(layout.columns, 4):
        _prefetch_next_group(k, layout, panels, start // 4, 4)
        for column in (start + i for i in range(count)):
            weights = [unpack.floats(unpack.Block(layout, panel, column)) for panel in panels]
            for t, row in enumerate(rows):
                value = (row + column).broadcast(k.lanes)
                for p, weight in enumerate(weights):
                    totals[p][t].set(k.multiply_add(weight, value, totals[p][t].get()))


def _accumulate_integers(
    k: Kernel, layout: PanelLayout, panels: list[Pointer], rows: list[Pointer], totals: list[list[Variable]]
) -> None:
    with k.loop(0, layout.columns // quantize.BLOCK) as number:
        _prefetch_next_group(k, layout, panels, number, quantize.BLOCK)
        records = [row + number * quantize.RECORD_WORDS for row in rows]
        for runs in zip(*(unpack.integers(layout, panel, number) for panel in panels), strict=True):
            _accumulate_run(k, runs, records, totals)


def _accumulate_run(
    k: Kernel, runs: Sequence[unpack.Run], records: list[Pointer], totals: list[list[Variable]]
) -> None:
    """`runs` has the same columns of each panel."""
    steps = (
        DotStep([quad for _, quad in quads], [record.cast(I32) + quads[0][0] // 4 for record in records])
        for quads in zip(*(run.quads for run in runs), strict=True)
    )
    sums, zero, half = k.isa.dot(steps, runs[0].largest), runs[0].zero, runs[0].half
    scales, offsets = [run.scale() for run in runs], [run.offset() for run in runs if run.offset]
    for t, record in enumerate(records):
        input_scale = (record + quantize.SCALE).broadcast(k.lanes)
        input_sum = (record + (quantize.SUM if half is None else quantize.HALF_SUMS + half)).broadcast(
            k.lanes
        )
        excess = input_sum * -zero
        for p, scale in enumerate(scales):
            dot = sums[p][t].to(F32)
            dot = k.multiply_add(dot, input_scale, excess) if zero else dot * input_scale
            total = k.multiply_add(dot, scale, totals[p][t].get())
            totals[p][t].set(k.multiply_add(offsets[p], input_sum, total) if offsets else total)


def _prefetch_next_group(
    k: Kernel, layout: PanelLayout, panels: list[Pointer], step: Value, columns: int
) -> None:
    """Decoding waits on memory, so the next job's weights are fetched at the pace that these are used."""
    step_bytes = layout.block.itemsize * k.lanes * columns // layout.type.block_size
    for panel in panels:
        ahead = panel + step * step_bytes + k.isa.group_panels * layout.panel_bytes
        for line in range(0, step_bytes, CACHE_LINE):
            (ahead + line).prefetch()
