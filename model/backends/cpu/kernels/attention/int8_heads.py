"""Rotates one head and rounds it to bytes, as `model/plan/int8_attention.py` defines.

In a KV block, keys lie as [quad of elements, slot, 4], so that a lane is one key, and values as
[quad of slots, element, 4], so that a lane is one element of the output. The slots' float32 scales follow,
and then their sums.

The vectors here have sixteen lanes on every CPU. LLVM splits them into as many registers as that takes.
"""

import math
from collections.abc import Callable

from octavo.model.backends.cpu.kernels.kernel import ROUNDER, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I8, I32, vector
from octavo.model.plan.batch import PAGE_SIZE
from octavo.model.plan.int8_attention import KEY_FOUR, QUERY_LEVELS, TINY, rotation_size

WIDTH = 16


def scales_of(block: Pointer, head_size: int) -> Pointer:
    return (block + PAGE_SIZE * head_size).cast(F32)


def sums_of(block: Pointer, head_size: int) -> Pointer:
    return scales_of(block, head_size) + PAGE_SIZE


def filled(k: Kernel, value: float, lanes: int = WIDTH) -> Value:
    return k.constant(vector(F32, lanes), value)


def folded(x: Value, combine: Callable[[Value, Value], Value], lanes: int) -> Value:
    """Combines the two halves of a vector, again and again, until it has this many lanes."""
    while x.lanes > lanes:
        x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
    return x


def sums_of_fours(x: Value) -> Value:
    """Sums each four of every sixteen floats. The result has a quarter of the lanes."""
    starts = [start + i for start in range(0, x.lanes, WIDTH) for i in range(WIDTH // 2)]
    twos = x.shuffle(starts) + x.shuffle([i + WIDTH // 2 for i in starts])
    return twos.shuffle(range(0, twos.lanes, 2)) + twos.shuffle(range(1, twos.lanes, 2))


def largest(x: Value) -> Value:
    """Finds the largest lane, as a scalar."""
    return folded(x, Value.max, 1).lane()


def total(x: Value) -> Value:
    """Sums the lanes in a fixed order, to a scalar."""
    return folded(x, Value.__add__, 1).lane()


def rotate(k: Kernel, out: Pointer, source: Pointer, head_size: int) -> None:
    """Applies the Hadamard transform. `out` may be `source`."""
    size = rotation_size(head_size)
    with k.loop(0, head_size, WIDTH) as at:
        x = (source + at).load(WIDTH) * size**-0.5
        for distance in (1, 2, 4, 8):
            signs = k.constant(vector(I32, WIDTH), [-1 << 31 if i & distance else 0 for i in range(WIDTH)])
            x = x.shuffle([i ^ distance for i in range(WIDTH)]) + (x.view(I32) ^ signs).view(F32)
        (out + at).store(x)
    for distance in (1 << bit for bit in range(4, size.bit_length() - 1)):
        with k.loop(0, head_size, 2 * distance) as start, k.loop(start, start + distance, WIDTH) as at:
            low = (out + at).load(WIDTH)
            high = (out + at + distance).load(WIDTH)
            (out + at).store(low + high)
            (out + at + distance).store(low - high)


def round_query(k: Kernel, out: Pointer, source: Pointer, head_size: int) -> tuple[Value, Value]:
    """Writes a query's bytes, and returns (offset, step). An element is (its byte + offset) * step."""
    rotated = k.scratch(F32, head_size)
    rotate(k, rotated, source, head_size)
    above, below, faults = (Variable(filled(k, 0)) for _ in range(3))
    with k.loop(0, head_size, WIDTH) as at:
        x = (rotated + at).load(WIDTH)
        above.set(above.get().max(x))
        below.set(below.get().max(x * -1.0))
        faults.set(faults.get() + x * 0.0)  # a maximum would lose a NaN
    depth = largest(below.get())
    extent = (largest(above.get()) + depth + total(faults.get())).max(TINY)
    inverse = extent.like(QUERY_LEVELS) / extent
    with k.loop(0, head_size, WIDTH) as at:
        levels = ((rotated + at).load(WIDTH) + depth.splat(WIDTH)) * inverse.splat(WIDTH) + ROUNDER
        (out + at).store(levels.view(I32).to(I8))
    return depth * inverse * -1.0, extent / float(QUERY_LEVELS)


def store(
    k: Kernel, block: Pointer, slot: Value, source: Pointer, head_size: int, is_faulty: Value, *, as_key: bool
) -> None:
    """Writes one key or value. If it is faulty, a key's scale is NaN and a value's is zero."""
    rotated = k.scratch(F32, head_size)
    rotate(k, rotated, source, head_size)
    limit = _limit(k, rotated, head_size, as_key=as_key)
    scale = limit.like(math.nan if as_key else 0).where(is_faulty, limit / 127.0)
    (scales_of(block, head_size) + slot).store(scale)
    inverse = (limit.like(127) / limit.max(TINY)).splat(WIDTH)
    sums = Variable(filled(k, 0))
    with k.loop(0, head_size, WIDTH) as at:
        rounded = (rotated + at).load(WIDTH) * inverse + ROUNDER
        sums.set(sums.get() + (rounded - ROUNDER))
        if as_key:
            quads = rounded.view(I32).to(I8).view(I32)
            for i in range(quads.lanes):
                (block + at * PAGE_SIZE + slot * 4 + i * 4 * PAGE_SIZE).store(quads.lane(i))
        else:
            # Other threads may be writing the other bytes of these quads.
            column = block + (slot & -4) * head_size + slot % 4 + at * 4
            integers = rounded.view(I32).to(I8)
            for i in range(WIDTH):
                (column + 4 * i).store(integers.lane(i))
    (sums_of(block, head_size) + slot).store(total(sums.get()))


def _limit(k: Kernel, head: Pointer, head_size: int, *, as_key: bool) -> Value:
    """Finds the magnitude that becomes 127."""
    magnitudes = Variable(filled(k, 0).view(I32))
    fours = Variable(filled(k, 0, WIDTH // 4))
    with k.loop(0, head_size, WIDTH) as at:
        x = (head + at).load(WIDTH)
        magnitudes.set(magnitudes.get().max(x.abs_bits()))
        if as_key:
            fours.set(fours.get().max(sums_of_fours(x.max(0.0))).max(sums_of_fours((x * -1.0).max(0.0))))
    absmax = largest(magnitudes.get()).splat(1).view(F32).lane()
    return absmax.max(largest(fours.get()) * (127 / KEY_FOUR)) if as_key else absmax
