"""Unpacks each weight type from a panel. Tiling is shared, so this is all that a type adds to the kernels.

The fields' names (`q`, `qh`, `d`, `e`, `m`, `dmin`) are those of `model/weights/types`, which follow GGML's.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from octavo.model.backends.cpu.isa.instruction_set import SIGNED
from octavo.model.backends.cpu.kernels.kernel import ByteArray
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32, I8, I16, I32
from octavo.model.backends.cpu.panels import PanelLayout
from octavo.model.weights.types.blocks import IQ4_LEVELS, MXFP4_LEVELS


class Group(NamedTuple):
    """One group of a matrix that `PanelLayout.allocate` made."""

    matrix: ByteArray
    number: Value

    def panel(self, panel: Value | int) -> Pointer:
        return self.matrix.row(self.matrix.length * panel + self.number)


@dataclasses.dataclass(frozen=True)
class Block:
    """One block of every row of a panel, or one of the equal parts of a block. `index` counts those."""

    layout: PanelLayout
    panel: Pointer
    index: Value
    parts: int = 1  # in a block: 1, or what `parts_of` gives
    _converted: dict[str, Value] = dataclasses.field(default_factory=dict)

    def load(self, field: str, unit: int = 0) -> Value:
        """Loads one unit of a field's bits, with a lane for each row."""
        region = self.layout.regions[field]
        lanes = self.layout.isa.lanes
        units = (self.panel + region.start).cast({1: I8, 2: I16, 4: I32}[region.unit])
        if region.units == 1:  # which all the parts share
            return (units + self.index // self.parts * lanes).load(lanes)
        return (units + self.index * (region.units // self.parts * lanes) + unit * lanes).load(lanes)

    def load_f16(self, field: str) -> Value:
        """Loads a float16 field as float32. It is converted once, however many sub-blocks use it."""
        if field not in self._converted:
            self._converted[field] = self.layout.isa.from_half(self.load(field))
        return self._converted[field]

    def load_i8(self, field: str, unit: int) -> Value:
        """Loads a signed byte as int32."""
        return self.load(field, unit).to(I32)

    def load_bits(self, field: str, unit: int, start: int, width: int, to: int = 0) -> Value:
        """Loads `width` bits from each of the unit's four bytes, moved from bit `start` to bit `to`."""
        packed = self.load(field, unit)
        moved = packed >> start - to if start >= to else packed << to - start
        return moved & ((1 << width) - 1 << to) * 0x01010101


class SubBlock(NamedTuple):
    """Columns of a panel that share a scale: a step's 32, or 16. Nothing is loaded until it is asked for.

    A weight is scale * (integer - zero_point) + offset.
    """

    # Each is a column of the step, and a vector whose lanes hold the four integers from that column on.
    # They come in pairs that make up eight columns.
    quads: Iterator[tuple[int, Value]]
    max_weight: int  # the largest integer, or SIGNED
    zero_point: int
    scale: Callable[[], Value]
    offset: Callable[[float], Value] | None = None  # gives the offset times a power of two
    half: int | None = None  # which half of the step, if it has 16 columns


def float_column(block: Block) -> Value:
    """Loads one column of a panel of F32, F16 or BF16 weights, as float32."""
    bits = block.load("value")
    match block.layout.type.name:
        case "F16":
            return block.layout.isa.from_half(bits)
        case "BF16":
            return (bits.to(I32, signed=False) << 16).view(F32)
    return bits.view(F32)


def parts_of(layout: PanelLayout) -> int:
    """Counts the parts of a block that are unpacked alike, each from its own share of every field.

    A loop over parts needs code for only one of them. Q3_K and Q5_K have none, since a byte of their high
    bits serves the whole block.
    """
    return {"Q2_K": 2, "Q4_K": 4, "Q6_K": 2, "IQ4_XS": 8}.get(layout.type.name, 1)


def sub_blocks(block: Block, step: int) -> list[SubBlock]:
    """Unpacks 32 columns of a quantized block or part, from column 32 * step on."""
    return _UNPACKERS[block.layout.type.name](block, step)


# Each unpacker gets a block and `j`, which says which 32 of its weights are wanted. `i` numbers their quads.


def _byte_range(block: Block) -> tuple[int, int]:
    """Returns `max_weight` and `zero_point` for weights that take a whole byte."""
    return (SIGNED, 0) if block.layout.isa.signed_weights else (255, 128)


def _q8_0(block: Block, j: int) -> list[SubBlock]:
    max_weight, zero_point = _byte_range(block)
    quads = ((4 * i, block.load("q", i)) for i in range(8))
    return [SubBlock(quads, max_weight, zero_point, lambda: block.load_f16("d"))]


def _nibbles(block: Block, first_unit: int = 0) -> Iterator[tuple[int, Value]]:
    """Yields the quads of 16 bytes whose low nibbles are 16 columns, and whose high ones are the next 16."""
    for first in (0, 2):
        units = {i: block.load("q", first_unit + i) for i in (first, first + 1)}
        for shift in (0, 4):
            yield from ((4 * (i + shift), packed >> shift & 0x0F0F0F0F) for i, packed in units.items())


def _q4_or_q5(block: Block, j: int) -> list[SubBlock]:
    quads = _nibbles(block)
    max_weight = 15
    if "qh" in block.layout.regions:
        quads = ((at, low | block.load_bits("qh", 0, at // 4, 1, to=4)) for at, low in quads)
        max_weight = 31
    if "m" in block.layout.regions:
        return [
            SubBlock(quads, max_weight, 0, lambda: block.load_f16("d"), lambda by: block.load_f16("m") * by)
        ]
    return [SubBlock(quads, max_weight, (max_weight + 1) // 2, lambda: block.load_f16("d"))]


def _looked_up(block: Block, j: int, levels: list[int]) -> Iterator[tuple[int, Value]]:
    """Yields the quads of a type whose nibbles number its levels."""
    for at, indices in _nibbles(block, j * 4):
        yield at, block.layout.isa.look_up(levels, indices.view(I8)).view(I32)


def _iq4(block: Block, j: int) -> list[SubBlock]:
    max_weight, zero_point = _byte_range(block)
    quads = _looked_up(block, j, [int(level) + zero_point for level in IQ4_LEVELS])
    scale = _sub_scale(block, j) if "scales" in block.layout.regions else lambda: block.load_f16("d")
    return [SubBlock(quads, max_weight, zero_point, scale)]


def _mxfp4(block: Block, j: int) -> list[SubBlock]:
    # Small unsigned integers suit every dot product, and let those with 16-bit sums widen only once.
    zero_point = -int(MXFP4_LEVELS.min())
    levels = [int(level) + zero_point for level in MXFP4_LEVELS]

    def scale() -> Value:
        return (block.load("e").to(I32, signed=False) << 23).view(F32)

    return [SubBlock(_looked_up(block, j, levels), max(levels), zero_point, scale)]


def _sub_scale(block: Block, unit: int) -> Callable[[], Value]:
    return lambda: block.load_i8("scales", unit).to(F32) * block.load_f16("d")


def _sub_offset(block: Block, unit: int) -> Callable[[float], Value]:
    return lambda by: block.load_i8("minimums", unit).to(F32) * (block.load_f16("dmin") * -by)


def _q4_k_or_q5_k(block: Block, j: int) -> list[SubBlock]:
    quads = ((4 * i, block.load_bits("q", j // 2 * 8 + i, j % 2 * 4, 4)) for i in range(8))
    max_weight = 15
    if "qh" in block.layout.regions:
        quads = ((at, low | block.load_bits("qh", at // 4, j, 1, to=4)) for at, low in quads)
        max_weight = 31
    return [SubBlock(quads, max_weight, 0, _sub_scale(block, j), _sub_offset(block, j))]


def _halves(
    block: Block, j: int, quad: Callable[[int], Value], max_weight: int, zero_point: int
) -> list[SubBlock]:
    """Makes the two sub-blocks of a step, for the types with a byte of scale for every 16 weights."""

    def sub_block(half: int) -> SubBlock:
        quads = ((4 * i, quad(i)) for i in range(4 * half, 4 * half + 4))
        return SubBlock(quads, max_weight, zero_point, _sub_scale(block, j * 2 + half), half=half)

    return [sub_block(0), sub_block(1)]


def _two_bits(block: Block, field: str, j: int, i: int, to: int = 0) -> Value:
    return block.load_bits(field, j // 4 * 8 + i, j % 4 * 2, 2, to)


def _q2_k(block: Block, j: int) -> list[SubBlock]:
    """Reads scales that are still packed: a byte has a sub-block's scale, and above it its minimum."""

    def nibble(half: int, shift: int) -> Value:
        return (block.load("packed_scales", j * 2 + half).to(I32, signed=False) >> shift & 15).to(F32)

    def sub_block(half: int) -> SubBlock:
        return SubBlock(
            quads=((4 * i, _two_bits(block, "q", j, i)) for i in range(4 * half, 4 * half + 4)),
            max_weight=3,
            zero_point=0,
            scale=lambda: nibble(half, 0) * block.load_f16("d"),
            offset=lambda by: nibble(half, 4) * (block.load_f16("dmin") * -by),
            half=half,
        )

    return [sub_block(0), sub_block(1)]


def _q3_k(block: Block, j: int) -> list[SubBlock]:
    def quad(i: int) -> Value:
        return _two_bits(block, "q", j, i) | block.load_bits("qh", i, j, 1, to=2)

    return _halves(block, j, quad, max_weight=7, zero_point=4)


def _q6_k(block: Block, j: int) -> list[SubBlock]:
    """Reads the fields that `panel_fields` makes, in which three quads of four need only a mask."""

    def quad(i: int) -> Value:
        unit = j // 4 * 8 + i
        if j % 4 < 3:
            return block.load_bits(f"q{j % 4}", unit, 0, 6)
        low, middle, high = (block.load_bits(f"q{n}", unit, 6, 2, to) for n, to in ((1, 0), (0, 2), (2, 4)))
        return low | middle | high

    return _halves(block, j, quad, max_weight=63, zero_point=32)


_UNPACKERS = {
    "Q8_0": _q8_0,
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1"), _q4_or_q5),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), _iq4),
    **dict.fromkeys(("Q4_K", "Q5_K"), _q4_k_or_q5_k),
    "MXFP4": _mxfp4,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q6_K": _q6_k,
}
