"""64-bit Arm with the dot product of four bytes: Apple's chips, Graviton 2 and Raspberry Pi 5 onwards."""

from collections.abc import Iterable
from functools import partial

from octavo.model.backends.cpu.isa import native
from octavo.model.backends.cpu.isa.instruction_set import DotStep, Grid, InstructionSet
from octavo.model.backends.cpu.llvm.ir import I8


def _dot(steps: Iterable[DotStep], max_weight: int) -> Grid:
    sums: Grid = []
    for weights, inputs, quad in steps:
        sums = sums or [[panel.like(0) for _ in inputs] for panel in weights]
        for t, source in enumerate(inputs):
            # The instruction can pick a lane itself, so one load serves four steps.
            input_quad = (source + quad // 4 * 4).load(4).shuffle([quad % 4] * 4).view(I8)
            for p, panel in enumerate(weights):
                sums[p][t] = panel.f.intrinsic(
                    "llvm.aarch64.neon.sdot.v4i32.v16i8", panel.type, sums[p][t], panel.view(I8), input_quad
                )
    return sums


NEON = InstructionSet(
    name="neon",
    llvm_cpu="generic",
    features=("neon", "dotprod"),
    lanes=4,
    accumulators=24,
    tiles={4: 4, 3: 4, 2: 4, 1: 4},
    multiply_add=native.fused_multiply_add,
    from_half=native.from_half,
    to_half=native.to_half,
    dot=_dot,
    look_up=partial(native.shuffle_bytes, "llvm.aarch64.neon.tbl1.v16i8"),
    signed_weights=True,
)
