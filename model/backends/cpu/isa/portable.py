"""For any CPU that LLVM knows: 128-bit vectors, and nothing that could become a library call.

That rules out LLVM's own float16 conversions and fused multiply-add, which a baseline x86-64 lacks.
"""

from collections.abc import Iterable

from octavo.model.backends.cpu.isa.instruction_set import SIGNED, DotStep, Grid, InstructionSet
from octavo.model.backends.cpu.isa.pair_sums import dot_by_pairs
from octavo.model.backends.cpu.llvm.emit import Value
from octavo.model.backends.cpu.llvm.ir import F32, I16, I32

_REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16


def _from_half(half: Value) -> Value:
    bits = half.to(I32, signed=False)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    result = subnormal.where(magnitude < 0x0400, normal.where(magnitude < 0x7C00, normal + _REBIAS))
    return (result | (bits & 0x8000) << 16).view(F32)


def _to_half(value: Value) -> Value:
    bits = value.view(I32)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - _REBIAS + 0x0FFF + (magnitude >> 13 & 1)) >> 13
    # Beside 0.5 a float32 has the spacing of float16's subnormals, so the addition does the rounding.
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000
    result = subnormal.where(magnitude < _REBIAS + (1 << 23), normal.min(0x7C00))
    return (result.where(magnitude <= 0x7F800000, 0x7E00) | bits >> 16 & 0x8000).to(I16)


def _halves(value: Value, bits: int) -> tuple[Value, Value]:
    """Splits each lane into its low and its high half, both signed."""
    return (value << bits).signed_shift(bits), value.signed_shift(bits)


def _multiply(weights: Value, inputs: Value) -> Value:
    w0, w1 = _halves(weights.view(I16), 8)
    x0, x1 = _halves(inputs.view(I16), 8)
    return w0 * x0 + w1 * x1


def _widen(pairs: Value) -> Value:
    low, high = _halves(pairs.view(I32), 16)
    return low + high


def _dot(steps: Iterable[DotStep], max_weight: int) -> Grid:
    return dot_by_pairs(steps, max_weight, _multiply, _widen, Value.__add__)


def _unsigned_dot(sums: Grid, steps: Iterable[DotStep]) -> Grid:
    def multiply(weights: Value, inputs: Value) -> Value:
        w0, w1 = _halves(weights.view(I16), 8)
        return w0 * (inputs.view(I16) & 0xFF) + w1 * (inputs.view(I16) >> 8)

    return dot_by_pairs(steps, SIGNED, multiply, _widen, Value.__add__, sums)


def _look_up(table: list[int], indices: Value) -> Value:
    """Looks bytes up with selects alone. Each bit of the index halves the candidates."""
    candidates = [indices.like(entry) for entry in table]
    for bit in (1, 2, 4, 8):
        is_clear = (indices & bit).equals(0)
        candidates = [a.where(is_clear, b) for a, b in zip(candidates[::2], candidates[1::2], strict=True)]
    return candidates[0]


PORTABLE = InstructionSet(
    name="portable",
    llvm_cpu="",
    features=(),
    lanes=4,
    accumulators=8,
    tiles={2: 2, 1: 4},
    multiply_add=lambda a, b, c: a * b + c,
    from_half=_from_half,
    to_half=_to_half,
    dot=_dot,
    unsigned_dot=_unsigned_dot,
    look_up=_look_up,
    signed_weights=True,
    proven=True,
)
