"""64-bit Arm with the dot product of four bytes: Apple's chips, Graviton 2 and Raspberry Pi 5 onwards."""

from collections.abc import Iterable
from functools import partial

from octavo.model.backends.cpu.isa import native
from octavo.model.backends.cpu.isa.instruction_set import DotStep, Grid, InstructionSet
from octavo.model.backends.cpu.llvm.emit import Value
from octavo.model.backends.cpu.llvm.ir import I8, I32


def _dot(steps: Iterable[DotStep], max_weight: int) -> Grid:
    sums: Grid = []
    for weights, inputs, quad in steps:
        sums = sums or [[panel.like(0) for _ in inputs] for panel in weights]
        for t, source in enumerate(inputs):
            # The instruction can pick a lane itself, so one load serves four steps.
            input_quad = (source + quad // 4 * 4).load(4).shuffle([quad % 4] * 4).view(I8)
            for p, panel in enumerate(weights):
                sums[p][t] = _add_products(sums[p][t], panel, input_quad)
    return sums


def _unsigned_dot(sums: Grid, steps: Iterable[DotStep]) -> Grid:
    """The instruction takes only signed bytes, so the inputs lose 128, and the sums are put right after."""
    sums = [list(row) for row in sums]
    shortfalls = [row[0].like(0) for row in sums]
    for weights, inputs, quad in steps:
        for p, panel in enumerate(weights):
            shortfalls[p] = _add_products(shortfalls[p], panel, panel.view(I8).like(-128))
        for t, source in enumerate(inputs):
            signed = (source + quad // 4 * 4).load(4).view(I8) ^ -128
            input_quad = signed.view(I32).shuffle([quad % 4] * 4).view(I8)
            for p, panel in enumerate(weights):
                sums[p][t] = _add_products(sums[p][t], panel, input_quad)
    return [[total - shortfall for total in row] for row, shortfall in zip(sums, shortfalls, strict=True)]


def _add_products(total: Value, weights: Value, inputs: Value) -> Value:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return total.f.intrinsic(name, total.type, total, weights.view(I8), inputs)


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
    unsigned_dot=_unsigned_dot,
    look_up=partial(native.shuffle_bytes, "llvm.aarch64.neon.tbl1.v16i8"),
    signed_weights=True,
)
