"""Runs the engine on its own thread, for callers on an event loop.

Nothing else crosses between the two, but for the counters that the metrics read.
"""

import asyncio
import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from octavo.model.errors import BackendLost
from octavo.server.engine.core import Engine
from octavo.server.engine.request import Delta, Event, Request
from octavo.server.engine.turns import Turns
from octavo.server.errors import RequestError

log = logging.getLogger("octavo")

_MOST_UNREAD_STEPS = 64  # then a request is paused, until its caller has taken their deltas
_CLOSING_SECONDS = 3
# Steps that follow each other faster than this are delivered together. A delivery takes the GIL and a core
# from the engine, which would slow a small model by a tenth if it came with each step.
_DELIVERY_SECONDS = 0.02


class _Delivery(NamedTuple):
    """What some consecutive steps gave one request. An error can only be the last."""

    events: list[Delta | RequestError]
    steps: int


class AsyncEngine:
    """Streams requests' deltas from the engine's thread. Make it and use it on one event loop."""

    def __init__(self, engine: Engine, stall_seconds: float, turns: Turns | None = None) -> None:
        """Engines that have the same `turns` share the cores by time."""
        self._engine = engine
        self._turns = turns or Turns()
        self._loop = asyncio.get_running_loop()
        self._stall_seconds = stall_seconds
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None: stop
        self._output_queues: dict[Request, asyncio.Queue[_Delivery]] = {}
        self._unread_steps: Counter[Request] = Counter()
        self._undelivered: deque[list[Event]] = deque()  # the engine's thread appends each step's
        self._timer: asyncio.TimerHandle | None = None  # set while the loop will come unasked
        self._paused: set[Request] = set()
        self._stop_reason = ""
        self._has_ended = asyncio.Event()
        # The engine's thread writes these two.
        self._step_began: float | None = None
        self.load = engine.load()
        self._thread = threading.Thread(target=self._run, name="octavo-engine", daemon=True)
        self._thread.start()

    @property
    def fault(self) -> RequestError | None:
        """The reason why no request can be taken now, if there is one."""
        if self._stop_reason:
            return _unavailable(self._stop_reason)
        if (began := self._step_began) is not None and time.monotonic() - began > self._stall_seconds:
            return _unavailable(f"The engine has spent over {self._stall_seconds} s on one step.")
        return None

    async def ending(self) -> RequestError:
        """Waits until the engine stops or dies, and says which."""
        await self._has_ended.wait()
        return _unavailable(self._stop_reason)

    async def generate(self, request: Request) -> AsyncGenerator[list[Delta]]:
        """Yields the deltas of a step, or a few quick ones. Closing or cancelling it aborts the request."""
        if fault := self.fault:
            raise fault
        outputs = self._output_queues[request] = asyncio.Queue()
        self._commands.put(partial(self._engine.add, request))
        unfinished = request.num_choices
        try:
            while unfinished:
                if not outputs.empty():
                    await asyncio.sleep(0)  # so that a backlog does not keep the loop to itself
                elif request in self._paused:
                    self._paused.remove(request)
                    self._commands.put(partial(self._engine.resume, request))
                events, steps = await outputs.get()
                self._unread_steps[request] -= steps
                if deltas := [event for event in events if isinstance(event, Delta)]:
                    unfinished -= sum(delta.finish_reason is not None for delta in deltas)
                    yield deltas
                if isinstance(events[-1], RequestError):
                    raise events[-1]
        finally:
            del self._output_queues[request]
            del self._unread_steps[request]
            self._paused.discard(request)
            if unfinished:
                self._commands.put(partial(self._engine.abort, request))

    def stop(self) -> None:
        """Fails the unfinished requests now, and stops the engine after its current step."""
        for request in self._output_queues:  # the engine may be used again
            self._commands.put(partial(self._engine.abort, request))
        self._commands.put(None)
        self._end("The server has stopped. Send the request again.")

    def halt(self) -> None:
        """Stops from any other thread, or after the loop's end, and waits until the engine has stopped."""
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self.stop)
        self._commands.put(None)
        self._thread.join()

    async def close(self) -> None:
        """Stops, and waits for the engine's thread, but not for long if it hangs."""
        self.stop()
        await asyncio.to_thread(self._thread.join, _CLOSING_SECONDS)

    def _run(self) -> None:
        try:
            while self._drain_commands():
                self._step_began = time.monotonic()
                self._turns.take(self)
                events = self._engine.step(is_hurried=self._turns.is_contended)
                self._step_began = None
                self.load = self._engine.load()
                if events:
                    self._undelivered.append(events)
                    if self._timer is None or any(_is_last(event) for _, event in events):
                        self._loop.call_soon_threadsafe(self._collect)
        except BaseException as error:
            if not self._loop.is_closed():
                is_foreseen = isinstance(error, BackendLost)
                cause = str(error) if is_foreseen else "The engine has died."
                log.error("%s", cause, exc_info=not is_foreseen)
                self._loop.call_soon_threadsafe(self._end, f"{cause} Restart the server.")
        finally:
            self._turns.leave(self)

    def _drain_commands(self) -> bool:
        """Runs the commands that have come, and sleeps while there is no work. False means stop."""
        while not (self._engine.busy and self._commands.empty()):
            if not self._engine.busy:
                self._turns.leave(self)
            command = self._commands.get()
            if command is None:
                return False
            command()
            if self._commands.empty():
                self.load = self._engine.load()
        return True

    def _collect(self) -> None:
        """Delivers what the engine has left. If there was anything, it comes again by itself."""
        if self._timer:
            self._timer.cancel()
        self._timer = None  # first, so that a step which comes too late for this call asks for another
        if steps := [self._undelivered.popleft() for _ in range(len(self._undelivered))]:
            self._timer = self._loop.call_later(_DELIVERY_SECONDS, self._collect)
            self._deliver(steps)

    def _deliver(self, steps: list[list[Event]]) -> None:
        by_request: dict[Request, list[Delta | RequestError]] = {}
        for events in steps:
            for request, event in events:
                by_request.setdefault(request, []).append(event)
        step_counts = Counter(request for events in steps for request in dict(events))
        for request, own_events in by_request.items():
            if outputs := self._output_queues.get(request):
                outputs.put_nowait(_Delivery(own_events, step_counts[request]))
                self._unread_steps[request] += step_counts[request]
                # One delivery may be many steps of a fast model, which its caller had no chance to take.
                is_behind = outputs.qsize() > 1 and self._unread_steps[request] >= _MOST_UNREAD_STEPS
                if is_behind and request not in self._paused:
                    self._paused.add(request)
                    self._commands.put(partial(self._engine.pause, request))

    def _end(self, message: str) -> None:
        if not self._stop_reason:
            self._stop_reason = message
            self._has_ended.set()
            self._collect()
            self._deliver([[(request, _unavailable(message)) for request in self._output_queues]])


def _is_last(event: Delta | RequestError) -> bool:
    return isinstance(event, RequestError) or event.finish_reason is not None


def _unavailable(message: str) -> RequestError:
    return RequestError(message, status=503)
