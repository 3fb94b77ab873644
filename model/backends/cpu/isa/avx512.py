"""x86-64 with AVX-512: Xeons since Skylake. With its byte dot product, since Cascade Lake and AMD's Zen 4."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from octavo.model.backends.cpu.isa import int16, native
from octavo.model.backends.cpu.isa.avx2 import AVX2
from octavo.model.backends.cpu.isa.instruction_set import SIGNED, DotStep, Grid, InstructionSet
from octavo.model.backends.cpu.isa.pair_sums import dot_by_pairs
from octavo.model.backends.cpu.isa.vnni import dot_by_quads, unsigned_dot_by_quads
from octavo.model.backends.cpu.llvm.emit import Value
from octavo.model.backends.cpu.llvm.ir import I8, I16, I32, vector


def _multiply_unsigned(weights: Value, inputs: Value) -> Value:
    return weights.f.intrinsic(
        "llvm.x86.avx512.pmaddubs.w.512", vector(I16, 32), weights.view(I8), inputs.view(I8)
    )


def _multiply_signed(weights: Value, inputs: Value) -> Value:
    """Multiplies by signed weights. The instruction wants unsigned ones, so the signs move to the inputs."""
    weights = weights.view(I8)
    inputs = inputs.view(I8)

    def times_sign(value: Value) -> Value:
        return (value.like(0) - value).where(weights < 0, value)

    return _multiply_unsigned(times_sign(weights), times_sign(inputs))


def _widen(pairs: Value) -> Value:
    return pairs.f.intrinsic("llvm.x86.avx512.pmaddw.d.512", vector(I32, 16), pairs, pairs.like(1))


def _dot(steps: Iterable[DotStep], max_weight: int) -> Grid:
    multiply = _multiply_signed if max_weight == SIGNED else _multiply_unsigned
    return dot_by_pairs(steps, max_weight, multiply, _widen, lambda a, b: native.pin(a + b, "v"))


def _unsigned_dot(sums: Grid, steps: Iterable[DotStep]) -> Grid:
    def multiply(weights: Value, inputs: Value) -> Value:
        return _multiply_unsigned(inputs, weights)

    return dot_by_pairs(steps, SIGNED, multiply, _widen, lambda a, b: native.pin(a + b, "v"), sums)


AVX512 = InstructionSet(
    name="avx512",
    llvm_cpu="x86-64-v4",
    features=(*AVX2.features, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"),
    lanes=16,
    accumulators=24,
    tiles={4: 2, 3: 2, 2: 2, 1: 2},
    multiply_add=native.fused_multiply_add,
    from_half=native.from_half,
    to_half=native.to_half,
    dot=_dot,
    unsigned_dot=_unsigned_dot,
    look_up=partial(native.shuffle_bytes, "llvm.x86.avx512.pshuf.b.512"),
    signed_weights=True,
    proven=True,
)
AVX512_VNNI = replace(
    AVX512,
    name="avx512-vnni",
    features=(*AVX512.features, "avx512vnni"),
    tiles={6: 2, 4: 2, 3: 2, 2: 2, 1: 2},
    wide_tiles={6: 4, 4: 4, 3: 2, 2: 2, 1: 2},
    direct_rows=24,
    dot=dot_by_quads,
    unsigned_dot=unsigned_dot_by_quads,
    add_int16_products=int16.add_products_vnni,
    signed_weights=False,
)
