"""x86-64 with AVX2: Intel since Haswell, AMD since Zen."""

from collections.abc import Iterable
from functools import partial

from octavo.model.backends.cpu.isa import int16, native
from octavo.model.backends.cpu.isa.instruction_set import SIGNED, DotStep, Grid, InstructionSet
from octavo.model.backends.cpu.isa.pair_sums import dot_by_pairs
from octavo.model.backends.cpu.llvm.emit import Value
from octavo.model.backends.cpu.llvm.ir import I8, I16, I32, vector


def _multiply_unsigned(weights: Value, inputs: Value) -> Value:
    return weights.f.intrinsic(
        "llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), weights.view(I8), inputs.view(I8)
    )


def _multiply_signed(weights: Value, inputs: Value) -> Value:
    """Multiplies by signed weights. The instruction wants unsigned ones, so the signs move to the inputs."""

    def times_sign(value: Value) -> Value:
        return value.f.intrinsic("llvm.x86.avx2.psign.b", vector(I8, 32), value.view(I8), weights.view(I8))

    return _multiply_unsigned(times_sign(weights), times_sign(inputs))


def _widen(pairs: Value) -> Value:
    return pairs.f.intrinsic("llvm.x86.avx2.pmadd.wd", vector(I32, 8), pairs, pairs.like(1))


def _dot(steps: Iterable[DotStep], max_weight: int) -> Grid:
    multiply = _multiply_signed if max_weight == SIGNED else _multiply_unsigned
    return dot_by_pairs(steps, max_weight, multiply, _widen, lambda a, b: native.pin(a + b, "x"))


def _unsigned_dot(sums: Grid, steps: Iterable[DotStep]) -> Grid:
    def multiply(weights: Value, inputs: Value) -> Value:
        return _multiply_unsigned(inputs, weights)

    return dot_by_pairs(steps, SIGNED, multiply, _widen, lambda a, b: native.pin(a + b, "x"), sums)


AVX2 = InstructionSet(
    name="avx2",
    llvm_cpu="x86-64-v3",
    features=("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
    lanes=8,
    accumulators=12,
    tiles={4: 2, 3: 2, 2: 2, 1: 4},
    multiply_add=native.fused_multiply_add,
    from_half=native.from_half,
    to_half=native.to_half,
    dot=_dot,
    unsigned_dot=_unsigned_dot,
    look_up=partial(native.shuffle_bytes, "llvm.x86.avx2.pshuf.b"),
    add_int16_products=int16.add_products_avx2,
    signed_weights=True,
    signed_tiles={8: 1},  # so that more tokens share the work on the signs
    proven=True,
)
