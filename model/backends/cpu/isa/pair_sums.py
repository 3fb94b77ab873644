"""Integer dot products for CPUs whose byte multiply leaves 16-bit sums of pairs."""

from collections.abc import Callable, Iterable
from itertools import islice

from octavo.model.backends.cpu.isa.instruction_set import MAX_SUM_OF_FOUR, SIGNED, DotStep, Grid
from octavo.model.backends.cpu.llvm.emit import Value


def dot_by_pairs(
    steps: Iterable[DotStep],
    max_weight: int,
    multiply: Callable[[Value, Value], Value],  # weight bytes, input bytes -> int16 sums of pairs
    widen: Callable[[Value], Value],  # int16 -> int32 sums of pairs
    add: Callable[[Value, Value], Value],
    initial: Grid | None = None,  # what the sums start from, if not zero
) -> Grid:
    """Implements `InstructionSet.dot`, and widens to 32 bits as seldom as it can.

    Sums stay in 16 bits for as many steps as cannot overflow: two for bytes, all eight for 5-bit weights.
    """
    narrow_steps = 2 * (32767 // (MAX_SUM_OF_FOUR * (128 if max_weight == SIGNED else max_weight)))
    narrow: dict[tuple[int, int], Value] = {}  # int16 sums, by (panel, token)
    wide = {(p, t): total for p, row in enumerate(initial or []) for t, total in enumerate(row)}  # int32 sums

    def accumulate(sums: dict[tuple[int, int], Value], cell: tuple[int, int], value: Value) -> None:
        sums[cell] = add(sums[cell], value) if cell in sums else value

    steps = iter(steps)
    done = 0
    # If only two steps fit, both are done cell by cell, so that narrow sums need no registers of their own.
    while batch := list(islice(steps, 2 if narrow_steps == 2 else 1)):
        done += len(batch)
        weights, inputs, _ = batch[0]
        for t in range(len(inputs)):
            input_quads = [(step.inputs[t] + step.quad).broadcast(weights[0].lanes) for step in batch]
            for p in range(len(weights)):
                for step, input_quad in zip(batch, input_quads, strict=True):
                    accumulate(narrow, (p, t), multiply(step.weights[p], input_quad))
                if done % narrow_steps == 0:
                    accumulate(wide, (p, t), widen(narrow.pop((p, t))))
    for cell, rest in narrow.items():
        accumulate(wide, cell, widen(rest))
    return [[wide[p, t] for t in range(len(inputs))] for p in range(len(weights))]
