"""Quantizes a row of activations to int8, for the matmuls with quantized weights that read it."""

from functools import reduce
from typing import NamedTuple

from octavo.model.backends.cpu.isa.instruction_set import MAX_SUM_OF_FOUR
from octavo.model.backends.cpu.kernels.kernel import ROUNDER, F32Array, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32, I8, I32


class Sum(NamedTuple):
    """A sum of a record's values. It is stored times the scale, and times a power of two."""

    word: int
    factor: int  # minus the zero point of the commonest weights that need it, which saves them a product


# A block of inputs becomes a record of 32-bit words, much like GGML's Q8_1. The first eight hold the int8
# values, and these floats follow.
BLOCK = 32
SCALE = 8
SUM = Sum(9, -128)
HALF_SUMS = (Sum(10, -32), Sum(11, -32))  # of each half of the block
RECORD_WORDS = 12


def quantize(k: Kernel, out: F32Array, x: F32Array, *, width: int, pieces: int) -> None:
    """Turns each block of a row into a record.

    Shapes: out [rows, width / BLOCK, RECORD_WORDS]; x [rows, width].
    Job: one of a row's equal pieces.
    Loops: blocks, for their maxima; then blocks again, to round them. In one loop, a block would be too long
        a chain of dependent instructions to overlap with the next.
    """
    blocks = width // pieces // BLOCK
    row = k.job // pieces
    first_block = k.job % pieces * blocks
    records = out.row(row) + first_block * RECORD_WORDS
    x_row = x.row(row) + first_block * BLOCK
    with k.loop(0, blocks) as block:
        (records + block * RECORD_WORDS + SCALE).store(_absmax(x_row + block * BLOCK, max(8, k.lanes)).lane())
    with k.loop(0, blocks) as block:
        record = records + block * RECORD_WORDS
        starts = range(0, BLOCK, k.lanes)
        values = [(x_row + block * BLOCK + at).load(k.lanes) for at in starts]
        absmax = (record + SCALE).broadcast(k.lanes)
        scale = absmax * (1 / 127)
        inverse = k.floats(127) / absmax.max(1e-30)
        rounded = [value * inverse + ROUNDER for value in values]
        for at, value in zip(starts, rounded, strict=True):
            (record.cast(I8) + at).store(value.view(I32).to(I8))
        integers = [value - ROUNDER for value in rounded]
        middle = len(integers) // 2
        low = reduce(Value.__add__, integers[:middle]).sum()
        high = reduce(Value.__add__, integers[middle:]).sum()
        (record + SCALE).store(scale.lane())
        for (word, factor), total in zip((SUM, *HALF_SUMS), (low + high, low, high), strict=True):
            (record + word).store(total.lane() * (scale.lane() * float(factor)))


def _absmax(block: Pointer, lanes: int) -> Value:
    """Finds the magnitude that becomes 127: the largest, or more if four inputs sum past MAX_SUM_OF_FOUR."""
    magnitudes = [(block + at).load(lanes).abs_bits() for at in range(0, BLOCK, lanes)]
    sums = [each.view(F32) for each in magnitudes]
    for distance in (1, 4):
        sums = [each + each.shuffle([i ^ distance for i in range(lanes)]) for each in sums]
    # Compared as integers, a NaN is the largest, and so is not lost.
    max_sum = reduce(Value.max, (each.view(I32) for each in sums)).view(F32)
    lower_bound = max_sum * (127 / (MAX_SUM_OF_FOUR - 2))  # rounding may add a half to each of the four
    return reduce(Value.max, magnitudes, lower_bound.view(I32)).reduce_lanes(Value.max).view(F32)
