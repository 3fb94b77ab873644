"""How each weight type is read from a panel. Tiling is shared, so this is all that a type has to say."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from octavo.model.backends.cpu.emit import F32, I8, I16, I32, Pointer, Value
from octavo.model.backends.cpu.isa.instruction_set import SIGNED
from octavo.model.backends.cpu.panels import PanelLayout


@dataclass(frozen=True)
class Block:
    """One block of every row of a panel."""

    layout: PanelLayout
    panel: Pointer
    index: Value

    def load(self, field: str, unit: int = 0) -> Value:
        """A lane for each row, holding one unit of the field's bits."""
        region, lanes = self.layout.regions[field], self.layout.isa.lanes
        units = (self.panel + region.start).cast({1: I8, 2: I16, 4: I32}[region.unit])
        return (units + self.index * (region.units * lanes) + unit * lanes).load(lanes)

    def half(self, field: str) -> Value:
        return self.layout.isa.from_half(self.load(field))


class Integers(NamedTuple):
    """32 columns of a panel. A weight is scale * (integer - zero). Nothing is loaded until asked for."""

    quads: Iterator[tuple[int, Value]]  # a first column, and four integers from there on in each lane
    largest: int  # integer, or SIGNED
    zero: int
    scale: Callable[[], Value]


def floats(block: Block) -> Value:
    """One column of a panel."""
    bits = block.load("value")
    match block.layout.type.name:
        case "F16":
            return block.layout.isa.from_half(bits)
        case "BF16":
            return (bits.to(I32, signed=False) << 16).view(F32)
    return bits.view(F32)


def integers(block: Block) -> Integers:
    return _UNPACKERS[block.layout.type.name](block)


def _q8_0(block: Block) -> Integers:
    quads = ((4 * i, block.load("q", i)) for i in range(8))
    largest, zero = (SIGNED, 0) if block.layout.isa.signed_weights else (255, 128)
    return Integers(quads, largest, zero, lambda: block.half("d"))


def _q4_0(block: Block) -> Integers:
    def quads() -> Iterator[tuple[int, Value]]:
        for i in range(4):
            packed = block.load("q", i)
            yield 4 * i, packed & 0x0F0F0F0F
            yield 4 * i + 16, packed >> 4 & 0x0F0F0F0F

    return Integers(quads(), 15, 8, lambda: block.half("d"))


_UNPACKERS = {"Q8_0": _q8_0, "Q4_0": _q4_0}
