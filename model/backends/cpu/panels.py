"""How a weight matrix lies in memory.

A panel is as many rows as a vector has lanes, interleaved so that one load gives each lane a piece of its own
row. Packing only moves bytes: a matrix is as large in memory as in its file. Each field of the weight type's
block has its own region of the panel, [blocks, units, lanes], which keeps the integers aligned.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.quant import Bytes, WeightType

CACHE_LINE = 64


class Region(NamedTuple):
    start: int  # in the panel, in bytes
    unit: int  # the bytes that a lane takes at a time
    units: int  # in one block of one row


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


@dataclass(frozen=True)
class PanelLayout:
    type: WeightType
    columns: int
    isa: InstructionSet

    @property
    def blocks(self) -> int:
        return self.columns // self.type.block_size

    @property
    def group_rows(self) -> int:
        """Rows in a group of panels, the share of one matmul job. A matrix is padded to whole groups."""
        return self.isa.group_panels * self.isa.lanes

    @property
    def panel_bytes(self) -> int:
        return round_up(self.isa.lanes * self.type.nbytes(self.columns), CACHE_LINE)

    @cached_property
    def regions(self) -> dict[str, Region]:
        fields = {name: self.type.block[name] for name in self.type.block.names or ()}
        regions, start = {}, 0
        for name, field in sorted(fields.items(), key=lambda item: -item[1].itemsize):
            unit = min(field.itemsize, 4)
            regions[name] = Region(start, unit, field.itemsize // unit)
            start += field.itemsize * self.blocks * self.isa.lanes
        return regions

    def pack(self, rows: Bytes, panels: Bytes) -> None:
        """Fills `panels`, [panels, panel_bytes], from `rows` as a file stores them, [rows, bytes]."""
        lanes = self.isa.lanes
        if len(rows) % lanes:
            rows = np.pad(rows, ((0, -len(rows) % lanes), (0, 0)))
        blocks = rows.view(self.type.block)
        for name, (start, unit, units) in self.regions.items():
            field = np.ascontiguousarray(blocks[name])
            if name == "q" and field.dtype == np.int8 and not self.isa.signed_weights:
                field = field.view(np.uint8) ^ 0x80
            source = field.view(f"u{unit}").reshape(-1, lanes, self.blocks * units)
            region = panels[: len(source), start : start + self.blocks * units * lanes * unit]
            region.view(source.dtype).reshape(len(source), -1, lanes)[...] = source.swapaxes(1, 2)
