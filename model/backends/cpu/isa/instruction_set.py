"""What an instruction set supplies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from octavo.model.backends.cpu.llvm.emit import Pointer, Value


class DotStep(NamedTuple):
    """Four columns of an integer matmul tile."""

    weights: list[Value]  # for each panel, int32 [lanes]: a lane holds one output's four weight bytes
    inputs: list[Pointer]  # for each token, eight int32 that hold four signed bytes each, none below -127
    quad: int  # which of the eight


Grid: TypeAlias = list[list[Value]]  # [panel][token]
SIGNED = -1  # in place of the largest weight: the weights are signed bytes
# Of each eight inputs, the magnitudes of 0, 1, 4 and 5 sum to no more than this, as do the others'. So two
# steps' products with byte weights fit a 16-bit lane, which saves widening the first.
FOUR_INPUTS = 255


@dataclass(frozen=True, eq=False)
class InstructionSet:
    name: str
    llvm_cpu: str
    features: tuple[str, ...]  # in LLVM's words; the host must have them all
    lanes: int  # floats in a vector: 4, 8 or 16
    accumulators: int  # vector registers that a tile may fill with sums
    # Tokens in a matmul tile -> its panels. The most panels is the size of a group, and the others divide it.
    tiles: dict[int, int]

    multiply_add: Callable[[Value, Value, Value], Value]  # a * b + c, fused or not, but always alike
    from_half: Callable[[Value], Value]  # float16 bits -> float32
    to_half: Callable[[Value], Value]  # float32 -> float16 bits, to the nearest even
    # The exact int32 sums over some steps, given the largest weight. Steps emit their loads as they are
    # drawn, so drawing them one at a time keeps few registers live.
    dot: Callable[[Iterable[DotStep], int], Grid]
    look_up: Callable[[list[int], Value], Value]  # sixteen bytes, and a vector of bytes that index them
    signed_weights: bool  # whether `dot` takes SIGNED; if not, such weights are packed with 128 added
    signed_tiles: dict[int, int] = field(default_factory=dict)  # wider ones, for SIGNED weights
    proven: bool = False  # the tests have run on a CPU that has it

    @property
    def group_panels(self) -> int:
        return max(self.tiles.values())
