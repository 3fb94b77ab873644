"""Runs the engine on its own thread, for callers on an event loop. Nothing else crosses between the two."""

import asyncio
import logging
import queue
from collections.abc import AsyncGenerator, Callable
from functools import partial

from octavo.server.engine.core import Engine
from octavo.server.engine.request import Delta, Event, Request
from octavo.server.errors import RequestError
from octavo.server.threads import start_deep_thread

log = logging.getLogger("octavo")


class Bridge:
    """Make it and use it on one event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None: stop
        self._inboxes: dict[Request, asyncio.Queue[Delta | RequestError]] = {}
        self.alive = True
        self._thread = start_deep_thread(self._run, "octavo-engine")

    async def generate(self, request: Request) -> AsyncGenerator[list[Delta]]:
        """Yields what has come since the last time. Closing or cancelling it aborts the request."""
        if not self.alive:
            raise _stopped()
        inbox = self._inboxes[request] = asyncio.Queue()
        self._commands.put(partial(self._engine.add, request))
        unfinished = request.choices
        try:
            while unfinished:
                events = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
                if deltas := [event for event in events if isinstance(event, Delta)]:
                    unfinished -= sum(delta.finish_reason is not None for delta in deltas)
                    yield deltas
                if unfinished and isinstance(events[-1], RequestError):
                    raise events[-1]
        finally:
            del self._inboxes[request]
            if unfinished:
                self._commands.put(partial(self._engine.abort, request))

    def stop(self) -> None:
        """The engine stops after its current step, and unfinished requests get an error."""
        self._commands.put(None)

    async def close(self) -> None:
        self.stop()
        await asyncio.to_thread(self._thread.join)

    def _run(self) -> None:
        try:
            while self._obey():
                if events := self._engine.step():
                    self._loop.call_soon_threadsafe(self._deliver, events)  # one wake-up for the whole step
        except Exception:
            log.exception("The engine has died")
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._mourn)

    def _obey(self) -> bool:
        """Runs the commands that have come, and sleeps while there is no work. False means stop."""
        while not (self._engine.busy and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _deliver(self, events: list[Event]) -> None:
        for request, event in events:
            if request in self._inboxes:
                self._inboxes[request].put_nowait(event)

    def _mourn(self) -> None:
        self.alive = False
        self._deliver([(request, _stopped()) for request in self._inboxes])


def _stopped() -> RequestError:
    return RequestError("The server has stopped. Send the request again.", status=503)
