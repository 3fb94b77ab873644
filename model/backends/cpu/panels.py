"""The layout into which a weight matrix is repacked at load.

A panel is as many rows as a vector has lanes, interleaved so that one load gives each lane a piece of its own
row. Each field of the weight type's block has its own region of the panel, [blocks, units, lanes], which
keeps the integers aligned. Scales of six bits become bytes, so a type grows by 4% at most.

The panels of a group lie far apart: first come all the groups' first panels, then their second ones, and so
on. A thread that takes consecutive groups then reads several long streams, which memory delivers faster than
one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from octavo.model.backends.cpu.alignment import CACHE_LINE, ceil_div, round_up
from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.weights.types import Bytes, WeightType
from octavo.model.weights.types.fields import as_items, panel_block, panel_fields


class Region(NamedTuple):
    """Where one field of the blocks lies in a panel."""

    start: int  # in the panel, in bytes
    unit: int  # the bytes that a lane takes at a time
    units: int  # in one block of one row


@dataclass(frozen=True)
class PanelLayout:
    """The panels of a matrix with this weight type and width, for one instruction set."""

    type: WeightType
    columns: int
    isa: InstructionSet

    @property
    def blocks(self) -> int:
        """The number of blocks in a row."""
        return self.columns // self.type.block_size

    @property
    def group_rows(self) -> int:
        """The rows in a group of panels, which one matmul job takes. A matrix is padded to whole groups."""
        return self.isa.group_panels * self.isa.lanes

    @cached_property
    def block(self) -> np.dtype[Any]:
        """The fields of a block as a panel holds them."""
        return panel_block(self.type, signed=self.isa.signed_weights)

    @property
    def panel_bytes(self) -> int:
        return round_up(self.isa.lanes * self.blocks * self.block.itemsize, CACHE_LINE)

    @cached_property
    def regions(self) -> dict[str, Region]:
        fields = {name: self.block[name] for name in self.block.names or ()}
        regions = {}
        start = 0
        for name, field in sorted(fields.items(), key=lambda item: -item[1].itemsize):
            # Integers (`q`, `qh` and the like) go four bytes to a lane, which is what a dot product takes.
            unit = 4 if name.startswith("q") else field.base.itemsize
            regions[name] = Region(start, unit, field.itemsize // unit)
            start += field.itemsize * self.blocks * self.isa.lanes
        return regions

    def allocate(self, rows: int, zeros: Callable[[tuple[int, ...], DTypeLike], Bytes]) -> Bytes:
        """Makes a matrix of at least this many rows, viewed as [groups, a group's panels, panel_bytes]."""
        shape = (self.isa.group_panels, ceil_div(rows, self.group_rows), self.panel_bytes)
        return zeros(shape, np.uint8).swapaxes(0, 1)

    def pack(self, rows: Bytes, groups: Bytes) -> None:
        """Fills the first of a matrix's `groups` from `rows` as a file stores them, [rows, bytes]."""
        lanes = self.isa.lanes
        if len(rows) % self.group_rows:
            rows = np.pad(rows, ((0, -len(rows) % self.group_rows), (0, 0)))
        groups = groups[: len(rows) // self.group_rows]
        blocks = rows.reshape(-1).view(self.type.block)
        for name, field in panel_fields(self.type, blocks, signed=self.isa.signed_weights).items():
            start, unit, units = self.regions[name]
            contiguous = np.ascontiguousarray(as_items(field))
            source = contiguous.view(f"u{unit}").reshape(*groups.shape[:2], lanes, -1)
            region = groups[:, :, start : start + self.blocks * units * lanes * unit]
            target = region.view(source.dtype).reshape(*groups.shape[:2], -1, lanes)
            for lane in range(lanes):  # one transposing copy would have NumPy's inner loop run over the lanes
                target[:, :, :, lane] = source[:, :, lane]
