"""Integer dot products for CPUs whose byte multiply leaves 16-bit sums of pairs."""

from collections.abc import Callable, Iterable

from octavo.model.backends.cpu.emit import Value
from octavo.model.backends.cpu.isa.instruction_set import SIGNED, DotStep, Grid


def dot_by_pairs(
    steps: Iterable[DotStep],
    largest: int,
    multiply: Callable[[Value, Value], Value],  # weight bytes, input bytes -> int16 sums of pairs
    widen: Callable[[Value], Value],  # int16 -> int32 sums of pairs
    add: Callable[[Value, Value], Value],
) -> Grid:
    """Stays in 16 bits for as many steps as cannot overflow: eight for 4-bit weights, one for bytes."""
    run = 32767 // (2 * 127 * (128 if largest == SIGNED else largest))
    narrow: dict[tuple[int, int], Value] = {}
    wide: dict[tuple[int, int], Value] = {}

    def accumulate(sums: dict[tuple[int, int], Value], cell: tuple[int, int], value: Value) -> None:
        sums[cell] = add(sums[cell], value) if cell in sums else value

    for number, (weights, inputs) in enumerate(steps, start=1):
        for t, source in enumerate(inputs):
            four = source.broadcast(weights[0].lanes)
            for p, panel in enumerate(weights):
                accumulate(narrow, (p, t), multiply(panel, four))
                if number % run == 0:
                    accumulate(wide, (p, t), widen(narrow.pop((p, t))))
    for cell, rest in narrow.items():
        accumulate(wide, cell, widen(rest))
    return [[wide[p, t] for t in range(len(inputs))] for p in range(len(weights))]
