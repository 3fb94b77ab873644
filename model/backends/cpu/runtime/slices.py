"""Runs one long step as many short native calls, between which other models' steps can have the threads."""

import time
from collections.abc import Hashable, Iterator

from octavo.model.backends.cpu.alignment import ceil_div
from octavo.model.backends.cpu.runtime.compute_threads import ComputeThreads
from octavo.model.backends.cpu.runtime.executable import Executable

_SLICE_SECONDS = 0.02  # threads idle at the end of each slice, which must be long beside one job
_FIRST_JOBS = 4  # for each thread, in the first slice of a kind of phase
_MOST_GROWTH = 16  # from one slice to the next, since a very short one is timed badly


def run_in_slices(executable: Executable, threads: ComputeThreads) -> Iterator[None]:
    """Runs the phases in order, each as ranges of its jobs, and yields after each range.

    Jobs are independent, so the result does not depend on where the ranges end.
    """
    least = _FIRST_JOBS * threads.count
    sizes: dict[Hashable, int] = {}  # the jobs in a slice. Layers are alike, so the first one measures them.
    for number, phase in enumerate(executable.phases):
        jobs = ceil_div(int(phase.count[0]), phase.per_slice) * phase.jobs_per_slice
        kind = (jobs, *(call.specialization for call in phase.calls))
        done = 0
        while done < jobs:
            size = sizes.get(kind, least)
            count = ceil_div(jobs - done, ceil_div(jobs - done, size))  # so that the last is no sliver
            started = time.perf_counter()
            threads.run_jobs(executable.table, number, range(done, done + count))
            seconds = max(time.perf_counter() - started, _SLICE_SECONDS * count / size / _MOST_GROWTH)
            sizes[kind] = min(jobs, max(least, int(count * _SLICE_SECONDS / seconds)))
            done += count
            yield
