"""Sends each row to its experts, and brings their outputs back. A route is one row for one expert."""

import math

from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.kernels.matmul import JOB_TOKENS
from octavo.model.backends.cpu.llvm.emit import Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32, I64


def route(k: Kernel, experts: int, used: int, normalized: bool) -> None:
    """A job is one row. Whatever its scores are, even NaN, the experts that it chooses exist."""
    chosen, shares, scores = (array.row(k.job) for array in k.arguments(I32, F32, F32))
    left = k.scratch(F32, experts)
    with k.loop(0, experts) as expert:
        (left + expert).store(scores[expert])
    with k.loop(0, used) as rank:
        best = Variable(k.index(0))
        with k.loop(1, experts) as expert:
            best.set(expert.where(left[expert] > left[best.get()], best.get()))
        (chosen + rank).store(best.get().to(I32))
        (left + best.get()).store(k.constant(F32, -math.inf))

    peak, total = (scores + chosen[0]).broadcast(k.lanes), Variable(k.floats(0))
    with k.loop(0, used if normalized else experts) as i:
        total.set(total.get() + k.exp((scores + (chosen[i] if normalized else i)).broadcast(k.lanes) - peak))
    with k.loop(0, used) as rank:
        (shares + rank).store((k.exp((scores + chosen[rank]).broadcast(k.lanes) - peak) / total.get()).lane())


def sort(k: Kernel, experts: int, used: int) -> None:
    """One job, a counting sort of the routes by expert.

    It writes each row's `places` in that order, each place's source row, and the tasks of `expert_matmul`.
    """
    places, chosen, sources, tasks, rows, route_count, task_count = k.arguments(*[I32] * 4, *[I64] * 3)
    cursors = k.scratch(I64, experts)  # first a count of each expert's routes, then its next free place
    with k.loop(0, experts) as expert:
        (cursors + expert).store(k.index(0))
    with k.loop(0, rows[0]) as row, k.loop(0, used) as rank:
        cursor = cursors + chosen.row(row)[rank]
        cursor.store(cursor[0] + 1)

    start, made = Variable(k.index(0)), Variable(k.index(0))
    with k.loop(0, experts) as expert:
        end = start.get() + cursors[expert]
        (cursors + expert).store(start.get())
        with k.loop(start.get(), end, JOB_TOKENS) as first:
            for word, value in enumerate((expert, first, end.min(first + JOB_TOKENS))):
                (tasks.row(made.get()) + word).store(value.to(I32))
            made.set(made.get() + 1)
        start.set(end)
    route_count.store(start.get())
    task_count.store(made.get())

    with k.loop(0, rows[0]) as row, k.loop(0, used) as rank:
        cursor = cursors + chosen.row(row)[rank]
        (places.row(row) + rank).store(cursor[0].to(I32))
        (sources + cursor[0]).store(row.to(I32))
        cursor.store(cursor[0] + 1)


def combine(k: Kernel, width: int, used: int) -> None:
    """A job is one row. It sums in the order of its own ranking, which no other row can change."""
    outs, outputs, shares, places = k.arguments(F32, F32, F32, I32)
    for at, n in k.vectors(width):
        total = Variable(k.floats(0))
        with k.loop(0, used) as rank:
            output = k.load(outputs.row(places.row(k.job)[rank]) + at, n)
            total.set(k.multiply_add(output, (shares.row(k.job) + rank).broadcast(k.lanes), total.get()))
        k.store(outs.row(k.job) + at, total.get(), n)
