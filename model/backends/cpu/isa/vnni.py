"""x86-64's dot product of four bytes, and the CPUs that have it at 256 bits: Intel since Alder Lake."""

from collections.abc import Iterable
from dataclasses import replace

from octavo.model.backends.cpu.isa import int16, native
from octavo.model.backends.cpu.isa.avx2 import AVX2
from octavo.model.backends.cpu.isa.instruction_set import DotStep, Grid
from octavo.model.backends.cpu.llvm.emit import Value


def dot_by_quads(steps: Iterable[DotStep], max_weight: int) -> Grid:
    """Sums with VNNI's `vpdpbusd`, which multiplies unsigned weights by signed inputs."""
    sums: Grid = []
    for weights, inputs, quad in steps:
        sums = sums or [[panel.like(0) for _ in inputs] for panel in weights]
        lanes = weights[0].lanes
        for t, source in enumerate(inputs):
            input_quad = (source + quad).broadcast(lanes)
            for p, panel in enumerate(weights):
                sums[p][t] = _add_products(sums[p][t], panel, input_quad)
    return sums


def unsigned_dot_by_quads(sums: Grid, steps: Iterable[DotStep]) -> Grid:
    sums = [list(row) for row in sums]
    for weights, inputs, quad in steps:
        for t, source in enumerate(inputs):
            input_quad = (source + quad).broadcast(weights[0].lanes)
            for p, panel in enumerate(weights):
                sums[p][t] = _add_products(sums[p][t], input_quad, panel)
    return sums


def _add_products(total: Value, unsigned: Value, signed: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    total = total.f.intrinsic(name, total.type, total, unsigned, signed)
    return native.pin(total, "v" if total.lanes == 16 else "x")


AVX_VNNI = replace(
    AVX2,
    name="avx-vnni",
    features=(*AVX2.features, "avxvnni"),
    dot=dot_by_quads,
    unsigned_dot=unsigned_dot_by_quads,
    add_int16_products=int16.add_products_vnni,
    signed_weights=False,
)
