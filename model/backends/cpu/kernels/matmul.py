"""out = x @ weights.T + bias, in tiles of some panels by some tokens."""

from octavo.model.backends.cpu.emit import F32, I8, I32, I64, Pointer, Value, Variable
from octavo.model.backends.cpu.isa.instruction_set import DotStep
from octavo.model.backends.cpu.kernels import quantize, unpack
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.panels import CACHE_LINE, PanelLayout

JOB_TOKENS = 132  # few enough that their inputs stay in L2 while the weights stream past


def matmul(k: Kernel, layout: PanelLayout, biased: bool) -> None:
    """A job is one group of panels for up to JOB_TOKENS rows. Consecutive jobs take consecutive groups."""
    out, x, groups, row_count, *bias = k.arguments(F32, F32, I8, I64, *[F32] * biased)
    group, first_row = k.job % groups.length, k.job // groups.length * JOB_TOKENS
    accumulate = _accumulate_floats if layout.type.is_float else _accumulate_integers

    for row, tokens in k.tiles(first_row, row_count[0].min(first_row + JOB_TOKENS), list(k.isa.tiles)):
        height = k.isa.tiles[tokens]
        with k.loop(0, k.isa.group_panels, height) as first_panel:
            panels = [groups.row(group) + (first_panel + p) * layout.panel_bytes for p in range(height)]
            totals = [[Variable(k.floats(0)) for _ in range(tokens)] for _ in panels]
            accumulate(k, layout, panels, [x.row(row + t) for t in range(tokens)], totals)
            for p, panel_totals in enumerate(totals):
                column = group * layout.group_rows + (first_panel + p) * k.lanes
                for t, total in enumerate(panel_totals):
                    value = total.get() + (bias[0] + column).load(k.lanes) if biased else total.get()
                    (out.row(row + t) + column).store(value)


def _accumulate_floats(
    k: Kernel, layout: PanelLayout, panels: list[Pointer], rows: list[Pointer], totals: list[list[Variable]]
) -> None:
    for start, count in k.spans(layout.columns, 4):
        _prefetch_next_group(k, layout, panels, start, count)
        for column in (start + i for i in range(count)):
            weights = [unpack.floats(unpack.Block(layout, panel, column)) for panel in panels]
            for t, row in enumerate(rows):
                value = (row + column).broadcast(k.lanes)
                for p, weight in enumerate(weights):
                    totals[p][t].set(k.multiply_add(weight, value, totals[p][t].get()))


def _accumulate_integers(
    k: Kernel, layout: PanelLayout, panels: list[Pointer], rows: list[Pointer], totals: list[list[Variable]]
) -> None:
    with k.loop(0, layout.blocks) as block:
        _prefetch_next_group(k, layout, panels, block, 1)
        weights = [unpack.integers(unpack.Block(layout, panel, block)) for panel in panels]
        records = [row + block * quantize.RECORD_WORDS for row in rows]
        steps = (
            DotStep([quad for _, quad in quads], [record.cast(I32) + quads[0][0] // 4 for record in records])
            for quads in zip(*(panel.quads for panel in weights), strict=True)
        )
        sums = k.isa.dot(steps, weights[0].largest)
        scales, zero = [panel.scale() for panel in weights], weights[0].zero
        for t, record in enumerate(records):
            input_scale = (record + quantize.SCALE).broadcast(k.lanes)
            excess = (record + quantize.SUM).broadcast(k.lanes) * -zero
            for p, scale in enumerate(scales):
                dot = sums[p][t].to(F32)
                dot = k.multiply_add(dot, input_scale, excess) if zero else dot * input_scale
                totals[p][t].set(k.multiply_add(dot, scale, totals[p][t].get()))


def _prefetch_next_group(
    k: Kernel, layout: PanelLayout, panels: list[Pointer], block: Value, blocks: int
) -> None:
    """Decoding waits on memory, so the next job's weights are fetched at the pace that these are used."""
    block_bytes = layout.type.block.itemsize * k.lanes
    for panel in panels:
        ahead = panel + block * block_bytes + k.isa.group_panels * layout.panel_bytes
        for line in range(0, blocks * block_bytes, CACHE_LINE):
            (ahead + line).prefetch()
