"""Reads one row out of a packed matrix, so that an embedding tied to the output head is stored once."""

from octavo.model.backends.cpu.isa.instruction_set import SIGNED
from octavo.model.backends.cpu.kernels import unpack
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.ir import F32, I8, I32
from octavo.model.backends.cpu.panels import PanelLayout


def embed(k: Kernel, layout: PanelLayout) -> None:
    outs, table, indices = k.arguments(F32, I8, I32)
    index = indices[k.job]
    panel, lane = table + index // k.lanes * layout.panel_bytes, index % k.lanes
    out = outs.row(k.job)
    if layout.type.is_float:
        with k.loop(0, layout.columns) as column:
            (out + column).store(unpack.floats(unpack.Block(layout, panel, column)).lane(lane))
        return
    with k.loop(0, layout.blocks) as number:
        block, target = unpack.Block(layout, panel, number), out + number * layout.type.block_size
        for part in range(layout.type.block_size // 32):
            for run in unpack.integers(block, part):
                scale = run.scale().lane(lane).splat(4)
                offset = run.offset().lane(lane).splat(4) if run.offset else 0.0
                for at, quad in run.quads:
                    integers = quad.lane(lane).view(I8).to(I32, signed=run.largest == SIGNED)
                    (target + (part * 32 + at)).store((integers - run.zero).to(F32) * scale + offset)
