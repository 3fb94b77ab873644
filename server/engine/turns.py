"""Shares the cores among several models' engines, which take turns by time."""

import threading
import time
from weakref import WeakKeyDictionary

# An engine keeps the cores until it is this far ahead of one that waits. A change of turn wakes a thread and
# cools the caches, so it should not come with each of a small model's steps.
_SLICE_SECONDS = 0.01


class Turns:
    """Lets one engine step at a time. The next turn goes to the one that has had the least time.

    An engine keeps its turn from one step to the next. If it gave it up in between, one with short steps
    would get a step for each long one of another's, and so a sliver of the time. For the same reason, an
    engine that runs out of work keeps its lead: a job may come as many requests, of one long step each.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._seconds: dict[object, float] = {}  # how long each engine that has work has had the cores
        # The same for the idle ones, since the cores were last free. It must not keep a model in memory.
        self._idle_seconds: WeakKeyDictionary[object, float] = WeakKeyDictionary()
        self._holder: object = None
        self._since = 0.0  # when the holder was last charged

    @property
    def is_contended(self) -> bool:
        return len(self._seconds) > 1

    def take(self, engine: object) -> None:
        """Waits until the engine may take one step. Call it before each, and `leave` when out of work."""
        if self._holder is engine and not self.is_contended:  # whoever comes next will charge it
            return
        with self._changed:
            self._charge_holder()
            if engine not in self._seconds:  # it gets no credit for the time in which it was idle
                least = min(self._seconds.values(), default=0.0)
                self._seconds[engine] = max(least, self._idle_seconds.pop(engine, 0.0))
            if self._holder is None:
                self._holder = engine
            elif self._holder is engine and self._is_ahead(engine):
                self._pass_on()
            while self._holder is not engine:
                self._changed.wait()

    def leave(self, engine: object) -> None:
        """Gives up the engine's turn, if it has it."""
        with self._changed:
            self._charge_holder()
            if engine in self._seconds:
                self._idle_seconds[engine] = self._seconds.pop(engine)
            if not self._seconds:
                self._idle_seconds.clear()
            if self._holder is engine:
                self._pass_on()

    def _is_ahead(self, engine: object) -> bool:
        return self._seconds[engine] > min(self._seconds.values()) + _SLICE_SECONDS

    def _charge_holder(self) -> None:
        now = time.perf_counter()
        if self._holder is not None:
            self._seconds[self._holder] += now - self._since
        self._since = now

    def _pass_on(self) -> None:
        self._holder = min(self._seconds, key=self._seconds.__getitem__, default=None)
        self._changed.notify_all()
