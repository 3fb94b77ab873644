"""What an instruction set supplies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from octavo.model.backends.cpu.llvm.emit import Pointer, Value


class DotStep(NamedTuple):
    """Four columns of an integer matmul tile. A quad is four bytes in one int32."""

    weights: list[Value]  # for each panel, int32 [lanes]: a lane holds one output's quad of weights
    inputs: list[Pointer]  # for each token, eight quads of bytes; if signed, none below -127
    quad: int  # which of the eight


Grid: TypeAlias = list[list[Value]]  # [panel][token]
Dot: TypeAlias = Callable[[Iterable[DotStep], int], Grid]  # see `InstructionSet.dot`
SIGNED = -1  # given in place of `max_weight`, it means that the weights are signed bytes
# Of each eight inputs, the magnitudes of 0, 1, 4 and 5 sum to no more than this, as do the others'. So two
# steps' products with byte weights fit a 16-bit lane, which saves widening the first.
MAX_SUM_OF_FOUR = 255
_GROUPS_PER_THREAD = 6  # with fewer in a matmul, the wait for its last job costs what wide tiles gain


class SlabDot(NamedTuple):
    """A dot product that is quicker for many tokens, but needs a matmul to rearrange the weights first."""

    arrange: Callable[[Value, Value], tuple[Value, Value]]  # takes a panel's two quads of eight columns
    dot: Dot  # which gets the results in their place


@dataclass(frozen=True, eq=False)
class InstructionSet:
    """A CPU's vector width, its tile sizes, and the operations that LLVM cannot choose well by itself."""

    name: str
    llvm_cpu: str
    features: tuple[str, ...]  # in LLVM's words; the host must have them all
    lanes: int  # floats in a vector: 4, 8 or 16
    accumulators: int  # vector registers that a tile may fill with sums
    # The sizes of matmul tiles, as {tokens: panels}, from the most tokens down to one. The most panels is
    # the size of a group, and the others divide it.
    tiles: dict[int, int]

    multiply_add: Callable[[Value, Value, Value], Value]  # a * b + c, fused or not, but always alike
    from_half: Callable[[Value], Value]  # float16 bits -> float32
    to_half: Callable[[Value], Value]  # float32 -> float16 bits, to the nearest even
    # dot(steps, max_weight) gives the exact int32 sums over the steps. A step emits its loads when it is
    # taken from the iterator, so taking one at a time keeps few registers live.
    dot: Callable[[Iterable[DotStep], int], Grid]
    # unsigned_dot(sums, steps) adds to `sums` the products of signed weights and unsigned inputs. It takes an
    # even number of steps, two at a time. It is exact if, over those two, the four products of each quad's
    # first half have no partial sum past 16 bits, and likewise those of its second half.
    unsigned_dot: Callable[[Grid, Iterable[DotStep]], Grid]
    # look_up(table, indices) gives table[index] for each byte of a vector. The table has sixteen bytes.
    look_up: Callable[[list[int], Value], Value]
    signed_weights: bool  # whether `dot` takes SIGNED; if not, such weights are packed with 128 added
    signed_tiles: dict[int, int] = field(default_factory=dict)  # wider tiles, for SIGNED weights
    # Tiles of more panels, which load each input fewer times. Their groups are larger, so jobs are fewer.
    wide_tiles: dict[int, int] = field(default_factory=dict)
    direct_rows: int = 8  # up to which each tile unpacks the weights for itself, since a slab would not pay
    slab_dot: SlabDot | None = None
    # add_int16_products(total, a, b) adds to each lane the products of its two 16-bit integers in a and in b.
    # Only a set in which that is faster than floats has it.
    add_int16_products: Callable[[Value, Value, Value], Value] | None = None
    proven: bool = False  # whether the tests have run on a CPU that has it; if not, `selftest` checks it

    @property
    def group_panels(self) -> int:
        """The number of panels in a group, which is what one matmul job takes."""
        return max(self.tiles.values())

    def fitted_to(self, width: int, threads: int) -> "InstructionSet":
        """Takes the wide tiles if a matmul with so many outputs has jobs enough. They give the same bits."""
        if not self.wide_tiles:
            return self
        wide = replace(self, tiles=self.wide_tiles, direct_rows=self.direct_rows // 2, wide_tiles={})
        return wide if width >= _GROUPS_PER_THREAD * threads * wide.group_panels * self.lanes else self
