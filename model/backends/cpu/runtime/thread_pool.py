"""The worker threads that share a step with the engine's thread. Between bursts of steps they sleep."""

import threading
from collections.abc import Callable


class ThreadPool:
    """Runs `worker_loop(thread)` on each worker whenever it is woken.

    `worker_loop` works on steps, and returns when none has come for a while. Workers are numbered from 1,
    since the leader, which is the caller's own thread, is thread 0.
    """

    def __init__(self, num_workers: int, worker_loop: Callable[[int], None]) -> None:
        self._worker_loop = worker_loop
        self._closed = False
        self._wakeups = [threading.Event() for _ in range(num_workers)]
        self._threads = [
            threading.Thread(
                target=self._run, args=(number, wakeup), name=f"octavo-cpu-{number}", daemon=True
            )
            for number, wakeup in enumerate(self._wakeups, start=1)
        ]
        for thread in self._threads:
            thread.start()

    def wake(self) -> None:
        """Makes each worker call `worker_loop` after this, even one that is just now returning from it."""
        for wakeup in self._wakeups:
            if not wakeup.is_set():  # as it is while steps follow each other, and setting it takes a lock
                wakeup.set()

    def close(self) -> None:
        self._closed = True
        self.wake()
        for thread in self._threads:
            thread.join()

    def _run(self, number: int, wakeup: threading.Event) -> None:
        while not self._closed:
            wakeup.wait()
            # Cleared first, so that a wake-up during `worker_loop` is kept. One step can be a whole prompt.
            wakeup.clear()
            self._worker_loop(number)
