"""Integer dot products for CPUs whose byte multiply leaves 16-bit sums of pairs."""

from collections.abc import Callable, Iterable
from itertools import islice

from octavo.model.backends.cpu.isa.instruction_set import FOUR_INPUTS, SIGNED, DotStep, Grid
from octavo.model.backends.cpu.llvm.emit import Value


def dot_by_pairs(
    steps: Iterable[DotStep],
    largest: int,
    multiply: Callable[[Value, Value], Value],  # weight bytes, input bytes -> int16 sums of pairs
    widen: Callable[[Value], Value],  # int16 -> int32 sums of pairs
    add: Callable[[Value, Value], Value],
) -> Grid:
    """Stays in 16 bits for as many steps as cannot overflow: two for bytes, all eight for 5-bit weights."""
    run = 2 * (32767 // (FOUR_INPUTS * (128 if largest == SIGNED else largest)))
    narrow: dict[tuple[int, int], Value] = {}
    wide: dict[tuple[int, int], Value] = {}

    def accumulate(sums: dict[tuple[int, int], Value], cell: tuple[int, int], value: Value) -> None:
        sums[cell] = add(sums[cell], value) if cell in sums else value

    # The shortest runs are done cell by cell, so that their narrow sums need no registers of their own.
    steps, drawn = iter(steps), 0
    while batch := list(islice(steps, 2 if run == 2 else 1)):
        drawn, (weights, inputs, _) = drawn + len(batch), batch[0]
        for t in range(len(inputs)):
            fours = [(step.inputs[t] + step.quad).broadcast(weights[0].lanes) for step in batch]
            for p in range(len(weights)):
                for step, four in zip(batch, fours, strict=True):
                    accumulate(narrow, (p, t), multiply(step.weights[p], four))
                if drawn % run == 0:
                    accumulate(wide, (p, t), widen(narrow.pop((p, t))))
    for cell, rest in narrow.items():
        accumulate(wide, cell, widen(rest))
    return [[wide[p, t] for t in range(len(inputs))] for p in range(len(weights))]
