"""64-bit Arm with the matrix product of bytes (i8mm): Graviton 3, Axion and Cobalt 100 onwards.

`smmla` multiplies two tokens by two rows over eight columns, which is twice the work of `sdot`. It wants
eight columns of a row side by side, where a panel has four. So only slabs use it, since many tokens then
share the work of rearranging the weights.
"""

from collections.abc import Iterable
from dataclasses import replace

from octavo.model.backends.cpu.isa import native
from octavo.model.backends.cpu.isa.instruction_set import DotStep, Grid, SlabDot
from octavo.model.backends.cpu.isa.neon import NEON
from octavo.model.backends.cpu.llvm.emit import Value
from octavo.model.backends.cpu.llvm.ir import I8


def _arrange(first: Value, second: Value) -> tuple[Value, Value]:
    """Turns two quads of four rows into both quads of rows 0 and 1, and both of rows 2 and 3."""
    return first.shuffle([0, 4, 1, 5], second), first.shuffle([2, 6, 3, 7], second)


def _dot(steps: Iterable[DotStep], max_weight: int) -> Grid:
    # By (panel, pair of tokens, pair of rows). The lanes are the first token's two sums, then the second's.
    sums: dict[tuple[int, int, int], Value] = {}
    steps = iter(steps)
    for first, second in zip(steps, steps, strict=True):
        at = first.quad % 4
        quads = [(source + first.quad // 4 * 4).load(4) for source in first.inputs]
        for pair, token in enumerate(range(0, len(quads), 2)):
            other = quads[min(token + 1, len(quads) - 1)]  # an odd token is paired with itself
            inputs = quads[token].shuffle([at, at + 1, at + 4, at + 5], other).view(I8)
            for p, halves in enumerate(zip(first.weights, second.weights, strict=True)):
                for half, weights in enumerate(halves):
                    total = sums.get((p, pair, half), weights.like(0))
                    total = total.f.intrinsic(
                        "llvm.aarch64.neon.smmla.v4i32.v16i8", total.type, total, inputs, weights.view(I8)
                    )
                    sums[p, pair, half] = native.pin(total, "w")

    def of_token(p: int, token: int) -> Value:
        at = token % 2 * 2
        return sums[p, token // 2, 0].shuffle([at, at + 1, at + 4, at + 5], sums[p, token // 2, 1])

    return [[of_token(p, token) for token in range(len(first.inputs))] for p in range(len(first.weights))]


I8MM = replace(NEON, name="i8mm", features=(*NEON.features, "i8mm"), slab_dot=SlabDot(_arrange, _dot))
