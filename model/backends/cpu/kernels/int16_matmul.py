"""Matrix multiplication in 16-bit integers, whose blocks `model/weights/types/int16.py` describes.

A block is so long that a tile's inner loop is nothing but integer products, and needs no unpacking.
"""

from octavo.model.backends.cpu.kernels.kernel import ROUNDER, ByteArray, F32Array, I64Array, Kernel
from octavo.model.backends.cpu.kernels.matmul import JOB_TOKENS
from octavo.model.backends.cpu.kernels.unpack import Block, Group
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I16, I32
from octavo.model.backends.cpu.panels import PanelLayout
from octavo.model.weights.types.int16 import BLOCK, LEAST_LENGTH, STEPS

_PAIRS = BLOCK // 2  # a lane takes two integers at a time
_TILE_PANELS = 2
_PREFETCH_DISTANCE = 512  # bytes


def rounded_width(width: int) -> int:
    """Counts the 32-bit words of a rounded row: all its integers, and then a scale for each block."""
    return width // 2 + width // BLOCK


def round_to_int16(k: Kernel, out: F32Array, x: F32Array, *, width: int, pieces: int) -> None:
    """Rounds each block of a row to integers with one scale.

    Shapes: out [rows, rounded_width(width)]; x [rows, width].
    Job: one of a row's equal pieces.
    Loops: blocks, for their scales; then blocks again, to round them. In one loop, a block would be too long
        a chain of dependent instructions to overlap with the next.
    """
    blocks = width // pieces // BLOCK
    row = k.job // pieces
    first_block = k.job % pieces * blocks
    values = x.row(row) + first_block * BLOCK
    integers = out.row(row).cast(I16) + first_block * BLOCK
    scales = out.row(row) + width // 2 + first_block
    with k.loop(0, blocks) as block:
        squares = [k.floats(0), k.floats(0)]
        for number, at in enumerate(range(0, BLOCK, k.lanes)):
            value = (values + block * BLOCK + at).load(k.lanes)
            squares[number % 2] = k.multiply_add(value, value, squares[number % 2])
        length = k.sqrt((squares[0] + squares[1]).sum().resized(4))
        (scales + block).store((length.max(LEAST_LENGTH) * (1 / STEPS)).lane())
    with k.loop(0, blocks) as block:
        inverse = (k.constant(F32, 1) / scales[block]).splat(k.lanes)
        for at in range(0, BLOCK, 2 * k.lanes):
            source = values + block * BLOCK + at
            low, high = (k.multiply_add((source + i).load(k.lanes), inverse, ROUNDER) for i in (0, k.lanes))
            low_halves = range(0, 4 * k.lanes, 2)
            (integers + block * BLOCK + at).store(low.view(I16).shuffle(low_halves, high.view(I16)))


def int16_matmul(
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

    Shapes: out [rows, groups * group_rows]; x [rows, rounded_width(columns)];
        weights [groups, panels, bytes]; num_rows [1]; bias [out's width].
    Job: one group for up to JOB_TOKENS rows. Consecutive jobs take consecutive groups.
    Loops: tiles of tokens, tiles of panels, blocks, pairs of columns.
    """
    group = Group(weights, k.job % weights.length)
    first_row = k.job // weights.length * JOB_TOKENS
    end_row = num_rows[0].min(first_row + JOB_TOKENS)
    most_tokens = k.isa.accumulators // _TILE_PANELS
    for row, tokens in k.tiles(first_row, end_row, [most_tokens, 4, 1]):
        # The first tile fetches the next job's weights, so that no job waits on memory.
        distance = k.index(layout.panel_bytes).where(row.equals(first_row), _PREFETCH_DISTANCE)
        with k.loop(0, k.isa.group_panels, _TILE_PANELS) as first_panel:
            column = group.number * layout.group_rows + first_panel * k.lanes
            outputs = [out.row(row + t) + column for t in range(tokens)]
            for at in range(0, _TILE_PANELS * k.lanes, k.lanes):
                initial = (bias + column + at).load(k.lanes) if bias else k.floats(0)
                for output in outputs:
                    (output + at).store(initial)
            panels = [group.panel(first_panel + p) for p in range(_TILE_PANELS)]
            inputs = [x.row(row + t) for t in range(tokens)]
            with k.loop(0, layout.blocks) as block:
                _add_block(k, layout, outputs, inputs, panels, block, distance)


def _add_block(
    k: Kernel,
    layout: PanelLayout,
    outputs: list[Pointer],
    inputs: list[Pointer],
    panels: list[Pointer],
    block: Value,
    prefetch_distance: Value,
) -> None:
    """Adds one block's products to a tile's outputs. Its exact sums are in registers as [token][panel]."""
    add_products = k.isa.add_int16_products
    assert add_products
    sums = [[Variable(k.floats(0).view(I32)) for _ in panels] for _ in inputs]
    # Unrolling this loop makes it slower with AVX-512.
    with k.loop(block * _PAIRS, (block + 1) * _PAIRS) as pair:
        sources = [panel + layout.regions["q"].start + pair * (4 * k.lanes) for panel in panels]
        weights = [source.cast(I32).load(k.lanes) for source in sources]
        for source in sources:
            (source + prefetch_distance).prefetch()
        for row, totals in zip(inputs, sums, strict=True):
            two_inputs = (row.cast(I32) + pair).broadcast(k.lanes)
            for total, weight in zip(totals, weights, strict=True):
                total.set(add_products(total.get(), weight, two_inputs))
    scales = [Block(layout, panel, block).load("d").view(F32) for panel in panels]
    for output, row, totals in zip(outputs, inputs, sums, strict=True):
        input_scale = (row + layout.columns // 2 + block).broadcast(k.lanes)
        for p, (total, scale) in enumerate(zip(totals, scales, strict=True)):
            target = output + p * k.lanes
            target.store(k.multiply_add(total.get().to(F32) * input_scale, scale, target.load(k.lanes)))
