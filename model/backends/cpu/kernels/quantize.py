"""Rounds a row of activations to int8, for the matmuls with quantized weights that read it."""

from functools import reduce

from octavo.model.backends.cpu.emit import F32, I8, I32, Value
from octavo.model.backends.cpu.kernels.kernel import ROUNDER, Kernel

# 32 inputs become a record of 32-bit words: eight of int8 values, their scale, their scaled sum, and the
# scaled sum of each half.
BLOCK = 32
SCALE, SUM, HALF_SUMS, RECORD_WORDS = 8, 9, 10, 12


def quantize(k: Kernel, width: int) -> None:
    out, x = (array.row(k.job) for array in k.arguments(F32, F32))
    with k.loop(0, width // BLOCK) as block:
        record, starts = out + block * RECORD_WORDS, range(0, BLOCK, k.lanes)
        values = [(x + block * BLOCK + at).load(k.lanes) for at in starts]
        # Compared as integers, a NaN is the largest magnitude. So it becomes the scale, and is not lost.
        peak = reduce(Value.max, (value.view(I32) & 0x7FFFFFFF for value in values)).fold(Value.max).view(F32)
        scale, inverse = peak * (1 / 127), k.floats(127) / peak.max(1e-30)
        rounded = [value * inverse + ROUNDER for value in values]
        for at, value in zip(starts, rounded, strict=True):
            (record.cast(I8) + at).store(value.view(I32).to(I8))
        integers, middle = [value - ROUNDER for value in rounded], len(rounded) // 2
        low, high = (reduce(Value.__add__, half).sum() for half in (integers[:middle], integers[middle:]))
        (record + SCALE).store(scale.lane())
        for word, total in ((SUM, low + high), (HALF_SUMS, low), (HALF_SUMS + 1, high)):
            (record + word).store((total * scale).lane())
