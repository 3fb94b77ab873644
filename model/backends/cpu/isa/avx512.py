"""x86-64 with AVX-512 and its byte dot product: Xeons since Cascade Lake, AMD since Zen 4."""

from collections.abc import Iterable
from functools import partial

from octavo.model.backends.cpu.emit import Value
from octavo.model.backends.cpu.isa import native
from octavo.model.backends.cpu.isa.avx2 import AVX2
from octavo.model.backends.cpu.isa.instruction_set import DotStep, Grid, InstructionSet


def _dot(steps: Iterable[DotStep], largest: int) -> Grid:
    sums: Grid = []
    for weights, inputs in steps:
        sums = sums or [[panel.like(0) for _ in inputs] for panel in weights]
        for t, source in enumerate(inputs):
            four = source.broadcast(16)
            for p, panel in enumerate(weights):
                sums[p][t] = native.pin(_dot_bytes(sums[p][t], panel, four), "v")
    return sums


def _dot_bytes(total: Value, unsigned: Value, signed: Value) -> Value:
    return total.f.intrinsic("llvm.x86.avx512.vpdpbusd.512", total.type, total, unsigned, signed)


AVX512_VNNI = InstructionSet(
    name="AVX-512 VNNI",
    llvm_cpu="x86-64-v4",
    features=(*AVX2.features, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl", "avx512vnni"),
    lanes=16,
    accumulators=24,
    tiles={6: 2, 4: 2, 2: 2, 1: 2},
    multiply_add=native.fused_multiply_add,
    from_half=native.from_half,
    to_half=native.to_half,
    dot=_dot,
    look_up=partial(native.shuffle_bytes, "llvm.x86.avx512.pshuf.b.512"),
    signed_weights=False,
)
