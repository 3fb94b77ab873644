"""How each weight type is read from a panel. Tiling is shared, so this is all that a type has to say."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from octavo.model.backends.cpu.isa.instruction_set import SIGNED
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32, I8, I16, I32
from octavo.model.backends.cpu.panels import PanelLayout
from octavo.model.weights.types.blocks import IQ4_LEVELS


@dataclasses.dataclass(frozen=True)
class Block:
    """One block of every row of a panel."""

    layout: PanelLayout
    panel: Pointer
    index: Value
    _halves: dict[str, Value] = dataclasses.field(default_factory=dict)

    def load(self, field: str, unit: int = 0) -> Value:
        """A lane for each row, holding one unit of the field's bits."""
        region, lanes = self.layout.regions[field], self.layout.isa.lanes
        units = (self.panel + region.start).cast({1: I8, 2: I16, 4: I32}[region.unit])
        return (units + self.index * (region.units * lanes) + unit * lanes).load(lanes)

    def half(self, field: str) -> Value:
        """Converted once, however many parts of the block use it."""
        if field not in self._halves:
            self._halves[field] = self.layout.isa.from_half(self.load(field))
        return self._halves[field]

    def small(self, field: str, unit: int) -> Value:
        """A signed byte, as int32."""
        return self.load(field, unit).to(I32)

    def bits(self, field: str, unit: int, start: int, width: int, to: int = 0) -> Value:
        """`width` bits from each of the unit's four bytes, moved from bit `start` to bit `to`."""
        packed = self.load(field, unit)
        moved = packed >> start - to if start >= to else packed << to - start
        return moved & ((1 << width) - 1 << to) * 0x01010101


class Run(NamedTuple):
    """Columns of a panel that share a scale: 32, or half of them. Nothing is loaded until it is asked for.

    A weight is scale * (integer - zero) + offset. Quads come in pairs that make up eight columns.
    """

    quads: Iterator[
        tuple[int, Value]
    ]  # a first column of the 32, and four integers from there on in each lane
    largest: int  # integer, or SIGNED
    zero: int
    scale: Callable[[], Value]
    offset: Callable[[], Value] | None = None
    half: int | None = None


def floats(block: Block) -> Value:
    """One column of a panel."""
    bits = block.load("value")
    match block.layout.type.name:
        case "F16":
            return block.layout.isa.from_half(bits)
        case "BF16":
            return (bits.to(I32, signed=False) << 16).view(F32)
    return bits.view(F32)


def integers(block: Block, part: int) -> list[Run]:
    """The block's columns from 32 * part on."""
    return _UNPACKERS[block.layout.type.name](block, part)


# Each unpacker gets a block and `j`, which says which 32 of its weights are wanted.


def _q8_0(block: Block, j: int) -> list[Run]:
    largest, zero = (SIGNED, 0) if block.layout.isa.signed_weights else (255, 128)
    return [Run(((4 * i, block.load("q", i)) for i in range(8)), largest, zero, lambda: block.half("d"))]


def _nibbles(block: Block, first_unit: int = 0) -> Iterator[tuple[int, Value]]:
    for first in (0, 2):
        units = {i: block.load("q", first_unit + i) for i in (first, first + 1)}
        for shift in (0, 4):
            yield from ((4 * (i + shift), packed >> shift & 0x0F0F0F0F) for i, packed in units.items())


def _q4_or_q5(block: Block, j: int) -> list[Run]:
    quads, largest = _nibbles(block), 15
    if "qh" in block.layout.regions:
        quads, largest = ((at, low | block.bits("qh", 0, at // 4, 1, to=4)) for at, low in quads), 31
    if "m" in block.layout.regions:
        return [Run(quads, largest, 0, lambda: block.half("d"), lambda: block.half("m"))]
    return [Run(quads, largest, (largest + 1) // 2, lambda: block.half("d"))]


def _iq4(block: Block, j: int) -> list[Run]:
    isa = block.layout.isa
    largest, zero = (SIGNED, 0) if isa.signed_weights else (255, 128)
    levels = [int(level) + zero for level in IQ4_LEVELS]
    quads = ((at, isa.look_up(levels, indices.view(I8)).view(I32)) for at, indices in _nibbles(block, j * 4))
    scale = _sub_scale(block, j) if "scales" in block.layout.regions else lambda: block.half("d")
    return [Run(quads, largest, zero, scale)]


def _sub_scale(block: Block, unit: int) -> Callable[[], Value]:
    return lambda: block.small("scales", unit).to(F32) * block.half("d")


def _sub_offset(block: Block, unit: int) -> Callable[[], Value] | None:
    if "minimums" not in block.layout.regions:
        return None
    return lambda: block.small("minimums", unit).to(F32) * (block.half("dmin") * -1.0)


def _q4_k_or_q5_k(block: Block, j: int) -> list[Run]:
    quads, largest = ((4 * i, block.bits("q", j // 2 * 8 + i, j % 2 * 4, 4)) for i in range(8)), 15
    if "qh" in block.layout.regions:
        quads, largest = ((at, low | block.bits("qh", at // 4, j, 1, to=4)) for at, low in quads), 31
    return [Run(quads, largest, 0, _sub_scale(block, j), _sub_offset(block, j))]


def _halves(block: Block, j: int, quad: Callable[[int], Value], largest: int, zero: int) -> list[Run]:
    def run(half: int) -> Run:
        quads, unit = ((4 * i, quad(i)) for i in range(4 * half, 4 * half + 4)), j * 2 + half
        return Run(quads, largest, zero, _sub_scale(block, unit), _sub_offset(block, unit), half)

    return [run(0), run(1)]


def _two_bits(block: Block, field: str, j: int, i: int, to: int = 0) -> Value:
    return block.bits(field, j // 4 * 8 + i, j % 4 * 2, 2, to)


def _q2_k(block: Block, j: int) -> list[Run]:
    return _halves(block, j, lambda i: _two_bits(block, "q", j, i), 3, 0)


def _q3_k(block: Block, j: int) -> list[Run]:
    return _halves(block, j, lambda i: _two_bits(block, "q", j, i) | block.bits("qh", i, j, 1, to=2), 7, 4)


def _q6_k(block: Block, j: int) -> list[Run]:
    def quad(i: int) -> Value:
        low = block.bits("q", j // 4 * 16 + j % 2 * 8 + i, j // 2 % 2 * 4, 4)
        return low | _two_bits(block, "qh", j, i, to=4)

    return _halves(block, j, quad, 63, 32)


_UNPACKERS = {
    "Q8_0": _q8_0,
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1"), _q4_or_q5),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), _iq4),
    **dict.fromkeys(("Q4_K", "Q5_K"), _q4_k_or_q5_k),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q6_K": _q6_k,
}
