"""Rounds a row of activations to int8, for the matmuls with quantized weights that read it."""

from functools import reduce

from octavo.model.backends.cpu.isa.instruction_set import FOUR_INPUTS
from octavo.model.backends.cpu.kernels.kernel import ROUNDER, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32, I8, I32

# 32 inputs become a record of 32-bit words: eight of int8 values, their scale, their scaled sum, and the
# scaled sum of each half.
BLOCK = 32
SCALE, SUM, HALF_SUMS, RECORD_WORDS = 8, 9, 10, 12


def quantize(k: Kernel, width: int) -> None:
    out, x = (array.row(k.job) for array in k.arguments(F32, F32))
    # The peaks come first. In one loop, a block would be too long a chain to overlap with the next.
    with k.loop(0, width // BLOCK) as block:
        (out + block * RECORD_WORDS + SCALE).store(_peak(x + block * BLOCK, max(8, k.lanes)).lane())
    with k.loop(0, width // BLOCK) as block:
        record, starts = out + block * RECORD_WORDS, range(0, BLOCK, k.lanes)
        values = [(x + block * BLOCK + at).load(k.lanes) for at in starts]
        peak = (record + SCALE).broadcast(k.lanes)
        scale, inverse = peak * (1 / 127), k.floats(127) / peak.max(1e-30)
        rounded = [value * inverse + ROUNDER for value in values]
        for at, value in zip(starts, rounded, strict=True):
            (record.cast(I8) + at).store(value.view(I32).to(I8))
        integers, middle = [value - ROUNDER for value in rounded], len(rounded) // 2
        low, high = (reduce(Value.__add__, half).sum() for half in (integers[:middle], integers[middle:]))
        (record + SCALE).store(scale.lane())
        for word, total in ((SUM, low + high), (HALF_SUMS, low), (HALF_SUMS + 1, high)):
            (record + word).store((total * scale).lane())


def _peak(block: Pointer, lanes: int) -> Value:
    """The magnitude that becomes 127: the largest, unless four inputs would then sum past FOUR_INPUTS."""
    sizes = [(block + at).load(lanes).magnitude() for at in range(0, BLOCK, lanes)]
    fours = [size.view(F32) for size in sizes]
    for distance in (1, 4):
        fours = [each + each.shuffle([i ^ distance for i in range(lanes)]) for each in fours]
    # Rounding may add a half to each. Compared as integers, a NaN is the largest, and so is not lost.
    largest_four = reduce(Value.max, (each.view(I32) for each in fours)).view(F32) * (127 / (FOUR_INPUTS - 2))
    return reduce(Value.max, sizes, largest_four.view(I32)).fold(Value.max).view(F32)
