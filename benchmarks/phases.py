"""Shows where a step's time goes on one thread, and models what more threads could gain from its jobs.

    python benchmarks/phases.py MODEL [--threads N]

Each phase is timed alone, by the thread's CPU time. The gain is a model and not a measurement. It supposes
that a phase's jobs take equal time, and that handing them out and waiting for them is free, and that memory
keeps up. So it is a ceiling, and shows only whether a step has jobs enough.
"""

import argparse
import time
from collections import Counter
from contextlib import closing
from typing import NamedTuple

import numpy as np

from octavo.model.backends.cpu import CpuBackend
from octavo.model.backends.cpu.alignment import ceil_div
from octavo.model.backends.cpu.isa import supported
from octavo.model.backends.cpu.runtime import dispatch
from octavo.model.backends.cpu.runtime.compute_threads import ComputeThreads
from octavo.model.backends.cpu.runtime.memory import Arena
from octavo.model.backends.cpu.runtime.program import Phase
from octavo.model.loader import load_model
from octavo.model.plan.batch import PAGE_SIZE, Capacity, Chunk
from octavo.model.plan.passes.select_rows import select_rows_early

DEPTH = 4096
USERS = 16
CHUNK = 256


class Case(NamedTuple):
    name: str
    chunks: list[Chunk]
    repeats: int


def cases(depth: int) -> list[Case]:
    shared = list(range(depth // PAGE_SIZE))
    pages = list(range((depth + CHUNK) // PAGE_SIZE))
    users = [Chunk([1], depth, [*shared, len(shared) + user], 1, state=user) for user in range(USERS)]
    return [
        *(
            Case(f"rows with logits: {rows}", [Chunk(range(rows), 16, pages, rows)], 7)
            for rows in range(1, 9)
        ),
        Case(f"{CHUNK} rows", [Chunk(range(CHUNK), 0, pages, 1)], 1),
        Case(f"{CHUNK} rows at {depth}", [Chunk(range(CHUNK), depth, pages, 1)], 1),
        Case(f"1 row at {depth}", [Chunk([1], depth, pages, 1)], 5),
        Case(f"{USERS} users who share {depth}", users, 3),
    ]


def kind_of(phase: Phase) -> str:
    """Names a phase by its kernel. Those with several, which all work row by row, count together."""
    return "rowwise" if len(phase.calls) > 1 else phase.calls[0].emit.__name__


def report(backend: CpuBackend, one_thread: ComputeThreads, case: Case, threads: int) -> None:
    backend.forward(case.chunks)
    phases = backend._executable.phases
    rounds = np.zeros((case.repeats, len(phases)))
    jobs = np.ones(len(phases))
    for seconds in rounds:
        for number, phase in enumerate(phases):
            started = time.thread_time()
            one_thread.run(backend._executable.table + 8 * dispatch.PHASE_WORDS * number, 1)
            ended = time.thread_time()
            one_thread.run(backend._executable.table, 0)  # which takes only Python's part of that time
            seconds[number] = max(0.0, 2 * ended - started - time.thread_time())
            jobs[number] = max(1, ceil_div(int(phase.count[0]), phase.per_slice) * phase.jobs_per_slice)
    alone = np.median(rounds, axis=0)
    shared = alone / jobs * np.ceil(jobs / threads)
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    for number, phase in enumerate(phases):
        before[kind_of(phase)] += alone[number] / alone.sum()
        after[kind_of(phase)] += shared[number] / shared.sum()
    shares = ", ".join(f"{kind} {share:.0%} -> {after[kind]:.0%}" for kind, share in before.most_common(3))
    print(f"{case.name:26}{alone.sum() * 1e3:8.1f} ms  at most {alone.sum() / shared.sum():4.1f}×  {shares}")


def main(model: str, threads: int) -> None:
    plan = select_rows_early(load_model(model, kv_type="auto").plan)
    depth = min(DEPTH, plan.context_length - CHUNK) // PAGE_SIZE * PAGE_SIZE
    pages = depth // PAGE_SIZE + max(USERS, CHUNK // PAGE_SIZE)
    capacity = Capacity(CHUNK, USERS, USERS, depth + CHUNK, pages, states=USERS)
    # The back end cuts its jobs for all the threads, and then one thread runs them.
    with (
        closing(CpuBackend(plan, capacity, threads)) as backend,
        closing(ComputeThreads(1, supported()[0], Arena())) as one_thread,
    ):
        for page in range(pages):  # untouched pages would all be the one page of zeros
            backend.write_slot("full", page, backend.read_slot("full", page))
        print(f"Time on one thread, gain on {threads}, and each kernel's share on one -> on {threads}")
        for case in cases(depth):
            report(backend, one_thread, case, threads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=32)
    main(**vars(parser.parse_args()))
