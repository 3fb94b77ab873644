"""The hand-over between the thread that leads a step and the workers of its pool."""

import ctypes
import queue
import threading
from contextlib import closing

import numpy as np
import pytest

from octavo.model.backends.cpu.runtime import dispatch
from octavo.model.backends.cpu.runtime.compute_threads import ComputeThreads
from octavo.model.backends.cpu.runtime.memory import Arena
from octavo.model.backends.cpu.runtime.thread_pool import ThreadPool
from tests.support.backends import INSTRUCTION_SETS


def compute_threads(count):
    return ComputeThreads(count, INSTRUCTION_SETS[0], Arena())


def test_a_wake_up_that_comes_as_a_worker_gives_up_waiting_is_not_lost():
    calls = queue.SimpleQueue()
    may_return = threading.Event()

    def worker_loop(thread):
        calls.put(thread)
        may_return.wait(60)

    with closing(ThreadPool(1, worker_loop)) as pool:
        pool.wake()
        assert calls.get(timeout=60) == 1
        pool.wake()  # the next step begins after the worker last looked, and before it has returned
        may_return.set()
        assert calls.get(timeout=10) == 1


def test_a_worker_waits_for_a_leader_that_is_held_up_after_waking_it(monkeypatch):
    with closing(compute_threads(2)) as threads, monkeypatch.context() as patched:
        worker = threading.Thread(target=threads._pool._worker_loop, args=(1,))

        def wake_and_stall():
            worker.start()
            worker.join(0.3)  # it gives up after some milliseconds unless it knows of a step
            assert worker.is_alive()

        patched.setattr(threads._pool, "wake", wake_and_stall)
        threads.run(table=0, num_phases=0)
        worker.join()


def test_threads_stop_with_their_last_user():
    threads = compute_threads(2)
    (worker,) = threads._pool._threads
    threads.share().close()
    assert worker.is_alive()
    threads.close()
    assert not worker.is_alive()


def run_phases(threads, job_counts, do_job):
    """Runs a step that has a phase for each count, and in which each job is `do_job(phase, job)`."""
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(do_job)
    address = ctypes.cast(kernel, ctypes.c_void_p).value
    calls = np.array([(address, phase) for phase in range(len(job_counts))], np.int64)
    counts = np.array(job_counts, np.int64)
    table = np.array([(call.ctypes.data, 1, counts[n:].ctypes.data, 1, 1) for n, call in enumerate(calls)])
    leader = threading.Thread(target=threads.run, args=(table.ctypes.data, len(table)), daemon=True)
    leader.start()
    leader.join(60)
    assert not leader.is_alive()


@pytest.mark.parametrize("count", [1, 3, 32])
def test_each_job_runs_once_and_before_the_next_phase(count):
    job_counts = [0, 1, 2, 31, 32, 33, 100, 5, 0, 64]
    done = []
    with closing(compute_threads(count)) as threads:
        run_phases(threads, job_counts, lambda phase, job: done.append((phase, job)))
    assert sorted(done) == [(phase, job) for phase, jobs in enumerate(job_counts) for job in range(jobs)]
    assert done == sorted(done, key=lambda each: each[0])


def test_the_leader_takes_the_jobs_of_sleepers_beyond_its_neighbours(monkeypatch):
    done = []

    def do_job(phase, job):
        done.append(job)
        if job == 0:  # meanwhile, three workers do their own jobs and no others
            for worker in (1, 2, 3):
                threads._shared[dispatch.QUEUES + worker * dispatch.WORD_SPACING] = 0
                threads._shared[dispatch.UNFINISHED] -= 1

    with closing(compute_threads(8)) as threads, monkeypatch.context() as patched:
        patched.setattr(threads._pool, "wake", lambda: None)
        run_phases(threads, [8], do_job)
    assert done == [0, 4, 5, 6, 7]
