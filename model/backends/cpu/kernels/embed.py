"""The embedding lookup. It reads a packed matrix, so that a table tied to the output head is stored once."""

from octavo.model.backends.cpu.isa.instruction_set import SIGNED
from octavo.model.backends.cpu.kernels import unpack
from octavo.model.backends.cpu.kernels.kernel import ByteArray, F32Array, I32Array, Kernel
from octavo.model.backends.cpu.llvm.ir import F32, I8, I32
from octavo.model.backends.cpu.panels import PanelLayout


def embed(k: Kernel, out: F32Array, table: ByteArray, indices: I32Array, *, layout: PanelLayout) -> None:
    """Dequantizes one row of a table: out[row] = table[indices[row]].

    Shapes: out [rows, columns]; table [groups, panels, bytes]; indices [rows].
    Job: one row.
    Loops: blocks, steps of 32 columns, sub-blocks, quads. For float weights, just the columns.
    """
    index = indices[k.job]
    panel = unpack.Group(table, index // layout.group_rows).panel(index % layout.group_rows // k.lanes)
    lane = index % k.lanes
    out_row = out.row(k.job)
    if layout.type.is_float:
        with k.loop(0, layout.columns) as column:
            (out_row + column).store(unpack.float_column(unpack.Block(layout, panel, column)).lane(lane))
        return
    with k.loop(0, layout.blocks) as number:
        block = unpack.Block(layout, panel, number)
        target = out_row + number * layout.type.block_size
        for step in range(layout.type.block_size // 32):
            for sub_block in unpack.sub_blocks(block, step):
                scale = sub_block.scale().lane(lane).splat(4)
                offset = sub_block.offset(1.0).lane(lane).splat(4) if sub_block.offset else 0.0
                for at, quad in sub_block.quads:
                    integers = quad.lane(lane).view(I8).to(I32, signed=sub_block.max_weight == SIGNED)
                    values = (integers - sub_block.zero_point).to(F32) * scale + offset
                    (target + (step * 32 + at)).store(values)
