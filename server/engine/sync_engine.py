"""Runs the engine for callers that have no event loop. It runs one for them, on a thread of its own."""

import asyncio
import math
import os
import queue
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from contextlib import aclosing
from typing import Generic, Protocol, TypeVar

from octavo.server.engine.async_engine import AsyncEngine
from octavo.server.engine.core import Engine
from octavo.server.engine.request import Delta, Request
from octavo.server.errors import RequestError

Step = tuple[Request, list[Delta]]


class _Runtime(Protocol):
    @property
    def engine(self) -> Engine: ...

    def close(self) -> None: ...


RuntimeT = TypeVar("RuntimeT", bound=_Runtime)


class SyncEngine(Generic[RuntimeT]):
    """Generates with blocking calls, from any number of threads. It owns the runtime, and closes it."""

    def __init__(self, runtime: RuntimeT) -> None:
        self._runtime: RuntimeT | None = runtime
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="octavo-loop", daemon=True)
        self._thread.start()
        self._async_engine = asyncio.run_coroutine_threadsafe(self._start_engine(), self._loop).result()

    @property
    def runtime(self) -> RuntimeT:
        if self._process != os.getpid():
            raise RuntimeError("A forked process cannot use its parent's model. Load it after the fork.")
        if self._runtime is None:
            raise RequestError("The model has been closed.", status=503)
        return self._runtime

    def generate(self, requests: list[Request]) -> Generator[Step]:
        """Yields a request's deltas for each step. Closing it, or one request's error, aborts them all."""
        steps: queue.SimpleQueue[Step | None] = queue.SimpleQueue()
        # More than can run at once would only wait in the scheduler, and take memory there.
        concurrency = 2 * self.runtime.engine.backend.capacity.sequences
        pending = iter(requests)
        outcome: Future[None] = Future()
        try:
            with self._lock:
                _ = self.runtime
                relay = self._relay_all(pending, min(concurrency, len(requests)), steps)
                outcome = asyncio.run_coroutine_threadsafe(relay, self._loop)
            outcome.add_done_callback(lambda _: steps.put(None))
            yield from iter(steps.get, None)
            if outcome.exception():
                _ = self.runtime  # if it was closed, says so: `AsyncEngine`'s words are about a server
            outcome.result()
        finally:
            outcome.cancel()

    def close(self) -> None:
        if self._process != os.getpid():
            return
        if threading.current_thread().name.startswith("octavo-") and self._runtime is not None:
            # The garbage collector may call this on any thread, and none can wait for its own end.
            threading.Thread(target=self.close).start()
            return
        with self._lock:
            runtime = self._runtime
            self._runtime = None
            if runtime is not None:
                self._async_engine.halt()
                asyncio.run_coroutine_threadsafe(self._finish_tasks(), self._loop).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()
                runtime.close()
                del self._async_engine  # it holds the engine, and so the weights

    async def _start_engine(self) -> AsyncEngine:
        return AsyncEngine(self.runtime.engine, stall_seconds=math.inf)

    async def _relay_all(
        self, pending: Iterable[Request], concurrency: int, steps: "queue.SimpleQueue[Step | None]"
    ) -> None:
        async def relay() -> None:
            for request in pending:
                async with aclosing(self._async_engine.generate(request)) as generation:
                    async for deltas in generation:
                        steps.put((request, deltas))

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(relay())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _finish_tasks(self) -> None:
        """Waits until the open calls have learnt of the end."""
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
