"""Reads one row out of a packed matrix, so that an embedding tied to the output head is stored once."""

from octavo.model.backends.cpu.emit import F32, I8, I32
from octavo.model.backends.cpu.isa.instruction_set import SIGNED
from octavo.model.backends.cpu.kernels import unpack
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.panels import PanelLayout


def embed(k: Kernel, layout: PanelLayout) -> None:
    outs, table, indices = k.arguments(F32, I8, I32)
    index = indices[k.job]
    panel, lane = table + index // k.lanes * layout.panel_bytes, index % k.lanes
    with k.loop(0, layout.blocks) as number:
        block, out = unpack.Block(layout, panel, number), outs.row(k.job) + number * layout.type.block_size
        if layout.type.is_float:
            out.store(unpack.floats(block).lane(lane))
        else:
            weights = unpack.integers(block)
            scale = weights.scale().lane(lane).splat(4)
            for column, quad in weights.quads:
                integers = quad.lane(lane).view(I8).to(I32, signed=weights.largest == SIGNED)
                (out + column).store((integers - weights.zero).to(F32) * scale)
