"""The threads that help the engine's thread with a step. Between bursts of steps they sleep."""

import threading
from collections.abc import Callable


class Helpers:
    def __init__(self, count: int, assist: Callable[[int], None]) -> None:
        """`assist(thread)` works on steps until none comes for a while. The leader is thread 0."""
        self._closed = False
        self._alarms = [threading.Event() for _ in range(count)]
        self._threads = [
            threading.Thread(target=self._run, args=(assist, n, alarm), name=f"octavo-cpu-{n}", daemon=True)
            for n, alarm in enumerate(self._alarms, start=1)
        ]
        for thread in self._threads:
            thread.start()

    def wake(self) -> None:
        """Makes each helper call `assist` after this, even one that is just now returning from it."""
        for alarm in self._alarms:
            alarm.set()

    def close(self) -> None:
        self._closed = True
        self.wake()
        for thread in self._threads:
            thread.join()

    def _run(self, assist: Callable[[int], None], number: int, alarm: threading.Event) -> None:
        while not self._closed:
            alarm.wait()
            # Cleared first, so that a wake-up during `assist` is kept. One step can be a whole prompt.
            alarm.clear()
            assist(number)
