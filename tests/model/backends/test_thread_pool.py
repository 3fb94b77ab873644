"""The hand-over between the thread that leads a step and the workers of its pool."""

import queue
import threading
from contextlib import closing

from octavo.model.backends.cpu.runtime.compute_threads import ComputeThreads
from octavo.model.backends.cpu.runtime.thread_pool import ThreadPool
from tests.support.backends import INSTRUCTION_SETS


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
    with closing(ComputeThreads(2, INSTRUCTION_SETS[0])) as threads, monkeypatch.context() as patched:
        worker = threading.Thread(target=threads._pool._worker_loop, args=(1,))

        def wake_and_stall():
            worker.start()
            worker.join(0.3)  # it gives up after some milliseconds unless it knows of a step
            assert worker.is_alive()

        patched.setattr(threads._pool, "wake", wake_and_stall)
        threads.run(table=0, num_phases=0)
        worker.join()


def test_threads_stop_with_their_last_user():
    threads = ComputeThreads(2, INSTRUCTION_SETS[0])
    (worker,) = threads._pool._threads
    threads.share().close()
    assert worker.is_alive()
    threads.close()
    assert not worker.is_alive()
