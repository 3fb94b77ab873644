"""The softmax of attention, in parts that can be made apart and then merged.

A part is what one query has from some keys: the highest score, the sum of the shares relative to that, and
the sum of share * value.
"""

import math

from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32, vector
from octavo.model.backends.cpu.panels import round_up

_PEAK, _TOTAL, MIXED = 0, 1, 16
_LOWEST = -3e38  # finite, since it is subtracted from -inf


def part_words(head_size: int) -> int:
    return MIXED + round_up(head_size, 16)


def clear(k: Kernel, part: Pointer, size: int) -> None:
    (part + _PEAK).store(k.constant(F32, _LOWEST))
    (part + _TOTAL).store(k.constant(F32, 0))
    for at in range(0, size, k.lanes):
        (part + MIXED + at).store(k.floats(0))


def soften(
    k: Kernel, part: Pointer, scores: Pointer, keys: Value, seen: tuple[Value, Value], cap: float | None
) -> None:
    """Turns scores into shares, in place. The query sees the keys from the first of `seen` to the last."""
    first, last = seen
    if cap:
        with k.loop(0, keys, k.lanes) as at:
            (scores + at).store(k.tanh((scores + at).load(k.lanes) * (1 / cap)) * cap)
    with k.when((first > 0) | (last + 1 < (keys + k.lanes - 1 & -k.lanes))), k.loop(0, keys, k.lanes) as at:
        numbers = k.constant(vector(I32, k.lanes), list(range(k.lanes))) + at.to(I32).splat(k.lanes)
        is_seen = (numbers >= first.to(I32).splat(k.lanes)) & (numbers <= last.to(I32).splat(k.lanes))
        (scores + at).store((scores + at).load(k.lanes).where(is_seen, -math.inf))
    peaks, total = Variable(k.floats(_LOWEST)), Variable(k.floats(0))
    with k.loop(0, keys, k.lanes) as at:
        peaks.set(peaks.get().max((scores + at).load(k.lanes)))
    peak = peaks.get().fold(Value.max)
    with k.loop(0, keys, k.lanes) as at:
        share = k.bounded_exp((scores + at).load(k.lanes) - peak)
        (scores + at).store(share)
        total.set(total.get() + share)
    (part + _PEAK).store(peak.lane())
    (part + _TOTAL).store(total.get().sum().lane())


def merge(k: Kernel, whole: Pointer, part: Pointer, size: int) -> None:
    """A part that saw no key changes no bit of the whole."""
    old, new = ((each + _PEAK).broadcast(k.lanes) for each in (whole, part))
    peak = old.max(new)
    both = k.bounded_exp(old.shuffle([0] + [k.lanes] * (k.lanes - 1), new) - peak)
    kept, added = (both.shuffle([lane] * k.lanes) for lane in (0, 1))
    (whole + _PEAK).store(peak.lane())
    (whole + _TOTAL).store(whole[_TOTAL] * kept.lane() + part[_TOTAL] * added.lane())
    for at in range(MIXED, MIXED + size, k.lanes):
        (whole + at).store(
            k.multiply_add((part + at).load(k.lanes), added, (whole + at).load(k.lanes) * kept)
        )


def finish(k: Kernel, whole: Pointer, target: Pointer, size: int) -> None:
    for at, n in k.vectors(size):
        k.store(target + at, (whole + MIXED + at).load(k.lanes) / (whole + _TOTAL).broadcast(k.lanes), n)
