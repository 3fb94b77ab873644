"""Walks the runs of a chunk, and brings each its state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from octavo.model.backends.cpu.kernels.kernel import ByteArray, I32Array, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32
from octavo.model.plan.batch import NO_STATE


class Run(NamedTuple):
    first: Value  # its first row
    stop: Value  # the row after its last
    state: Pointer  # the job's part of the state before the first row, which the kernel updates in place


@contextmanager
def each_run(
    k: Kernel,
    states: ByteArray,
    runs: I32Array,
    first_runs: I32Array,
    chunk: Value,
    offset: Value,
    floats: int,
) -> Iterator[Run]:
    """Emits a loop over a chunk's runs, for a job whose part of a state is `floats` floats from `offset`.

    Shapes: states [slots, bytes]; runs and first_runs as in `Batch`.
    """
    with k.loop(first_runs[chunk], first_runs[chunk + 1]) as number:
        first, count, source, target = (runs.row(number)[field] for field in range(4))
        state = states.row(target).cast(F32) + offset
        with k.if_(source.equals(NO_STATE)):
            for at, size in k.vectors(floats):
                k.store(state + at, k.floats(0), size)
        with k.if_((source > NO_STATE) & ((source ^ target) > 0)):
            saved = states.row(source).cast(F32) + offset
            for at, size in k.vectors(floats):
                k.store(state + at, k.load(saved + at, size), size)
        yield Run(first, first + count, state)
