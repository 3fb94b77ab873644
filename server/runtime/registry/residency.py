"""Decides which models are in memory: it loads those that requests wait for, and unloads idle ones.

Models are loaded one at a time, in the order in which they were first wanted. Idle models make room, least
recently used first. If that is not enough, a busy one *drains*: its new requests wait, and it is unloaded
when those in flight have ended. So no model starves, however busy the others are.
"""

import asyncio
import gc
import logging
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from octavo.model.errors import ModelError
from octavo.server.engine.async_engine import AsyncEngine
from octavo.server.engine.turns import Turns
from octavo.server.errors import RequestError, SettingsError
from octavo.server.runtime import machine
from octavo.server.runtime.registry.heap import trim_heap
from octavo.server.runtime.registry.loader import ModelLoader
from octavo.server.runtime.registry.served import ServedModel
from octavo.server.runtime.sizing import format_bytes, resident_weight_bytes
from octavo.server.runtime.startup import EngineConfig, Runtime

log = logging.getLogger("octavo")

T = TypeVar("T")

# A model takes new requests for this many times as long as it took to load, before it may have to drain.
# Otherwise a crowd that wants more models than fit would have the server do little but load.
_TENURE_PER_LOAD = 2
_PATIENCE_SECONDS = 5  # with a draining model, which may have a long stream. Then others drain as well.
_POLL_SECONDS = 0.1
_MOST_COLLECTIONS = 5


class Residency:
    """Runs the loaded models' engines, and swaps models in and out. Make it and use it on one event loop."""

    def __init__(
        self,
        models: Callable[[], Iterable[ServedModel]],
        loader: ModelLoader,
        idle_seconds: int | None,
        stall_seconds: float,
    ) -> None:
        self._models = models
        self._loader = loader
        self._idle_seconds = idle_seconds
        self._stall_seconds = stall_seconds
        self._turns = Turns()
        self._engines: dict[ServedModel, AsyncEngine] = {}  # this loop's, whatever a later one gives a model
        self._loop = asyncio.get_running_loop()
        self._executor = ThreadPoolExecutor(1, "octavo-loader")
        self._changed = asyncio.Event()
        self.has_stopped = asyncio.Event()
        for model in self._loaded():
            self._start_engine(model)
        self._task = asyncio.create_task(self._run())

    async def acquire(self, model: ServedModel) -> None:
        """Waits until the model is loaded, and counts the caller among its users until `release`."""
        if self.has_stopped.is_set():
            raise stopped()
        if model.async_engine is not None and not model.is_draining:
            model.users += 1
            return
        if not model.waiters:
            model.wanted_since = time.monotonic()
        admitted: asyncio.Future[None] = self._loop.create_future()
        model.waiters.append(admitted)
        self._changed.set()
        try:
            await admitted
        except asyncio.CancelledError:
            if admitted in model.waiters:
                model.waiters.remove(admitted)
            elif not admitted.cancelled() and admitted.exception() is None:  # it came just too late
                self.release(model)
            raise

    def release(self, model: ServedModel) -> None:
        model.users -= 1
        model.last_used = time.monotonic()
        if not model.users:
            self._changed.set()

    def stop(self) -> None:
        """Fails the unfinished requests now, and stops each engine after its current step."""
        if self.has_stopped.is_set():
            return
        self.has_stopped.set()
        self._task.cancel()
        for model in self._models():
            _refuse_waiters(model, stopped())
        for async_engine in list(self._engines.values()):
            async_engine.stop()

    def halt(self) -> None:
        """Stops from any other thread, or after the loop's end, and waits until the engines have stopped."""
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self.stop)
        for async_engine in list(self._engines.values()):
            async_engine.halt()
        self._engines.clear()

    async def close(self) -> None:
        """Stops, and waits for the engines' threads. The models stay loaded."""
        self.stop()
        await asyncio.wait([self._task])  # it may be unloading a model, which it still has to close
        self._executor.shutdown(wait=False)
        for async_engine in list(self._engines.values()):
            await async_engine.close()

    def _loaded(self) -> list[ServedModel]:
        return [model for model in self._models() if model.runtime is not None]

    def _idle(self) -> list[ServedModel]:
        """Lists the loaded models that have no request in flight, least recently used first."""
        return sorted((model for model in self._loaded() if not model.users), key=lambda each: each.last_used)

    def _drainable(self) -> list[ServedModel]:
        """Lists the models that may drain, idle ones first, but not those that are slow to do so."""
        now = time.monotonic()
        due = (model for model in self._loaded() if model.kept_until <= now)
        willing = (model for model in due if not (model.is_draining and model.users))
        return sorted(willing, key=lambda model: (model.users > 0, model.kept_until))

    def _start_engine(self, model: ServedModel) -> None:
        assert model.runtime is not None
        model.async_engine = AsyncEngine(model.runtime.engine, self._stall_seconds, self._turns)
        self._engines[model] = model.async_engine

    async def _run(self) -> None:
        while True:
            self._changed.clear()
            idle = self._idle() if self._idle_seconds is not None else []
            seconds_left = idle[0].last_used + (self._idle_seconds or 0) - time.monotonic() if idle else None
            if seconds_left is not None and seconds_left <= 0:
                await self._unload(idle[0], "which was idle")
            elif wanted := [model for model in self._models() if model.waiters]:
                await self._serve_waiters(min(wanted, key=lambda model: model.wanted_since))
            else:
                await self._wait_for_change(seconds_left)

    async def _wait_for_change(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    async def _serve_waiters(self, model: ServedModel) -> None:
        """Loads a model and admits the requests that wait for it, or tells them why it cannot be loaded."""
        try:
            await self._load(model)
        except (asyncio.CancelledError, KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:  # a Rust library's panic is no Exception
            _refuse_waiters(model, load_failure(model.name, error))
        await self._in_thread(trim_heap)  # of what compiling and repacking have freed

    async def _load(self, model: ServedModel) -> None:
        began = time.monotonic()
        # This comes first, so that a model which is damaged or too large unloads no other.
        config = await self._in_thread(self._loader.prepare, model)
        seconds = time.monotonic() - began
        await self._make_room(model, config)
        if not model.waiters:  # their clients have left
            return
        began = time.monotonic()
        starting = self._executor.submit(self._loader.start, config)
        try:
            runtime = await asyncio.wrap_future(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(_close_unwanted)
            raise
        seconds += time.monotonic() - began
        model.attach(runtime, config.memory)
        model.kept_until = time.monotonic() + _TENURE_PER_LOAD * seconds
        self._start_engine(model)
        _admit_waiters(model)
        log.info("Loaded %r in %.1f s. It may take %s.", model.name, seconds, format_bytes(model.memory))
        for note in runtime.model.checkpoint.notes:
            log.warning("%r: %s", model.name, note)

    async def _make_room(self, wanted: ServedModel, config: EngineConfig) -> None:
        """Unloads models until this one fits, unless its waiters leave first."""
        reason = f"to make room for {wanted.name!r}"
        next_drain = 0.0
        while wanted.waiters and not self._fits(config.memory, without=[]):
            self._changed.clear()
            if victims := self._victims(config.memory, self._idle()):
                await self._unload(victims[0], reason)
                continue
            now = time.monotonic()
            for victim in self._victims(config.memory, self._drainable()) if now >= next_drain else ():
                victim.is_draining = True
                next_drain = now + _PATIENCE_SECONDS
            await self._wait_for_change(_POLL_SECONDS)
        for model in self._loaded():
            model.is_draining = False
            _admit_waiters(model)
        # The budget was fixed at the start, and other programs may have taken memory since.
        weights = resident_weight_bytes(config.model.plan, config.settings.backend)
        while wanted.waiters and (available := machine.available_memory()) < weights:
            if not self._idle():
                sizes = f"its weights take {format_bytes(weights)}, but {format_bytes(available)} is free"
                raise MemoryError(sizes)
            await self._unload(self._idle()[0], reason)

    def _fits(self, memory: int, without: Sequence[ServedModel]) -> bool:
        others = [model.memory for model in self._loaded() if model not in without]
        return not others or self._loader.fit_together([memory, *others])

    def _victims(self, memory: int, candidates: list[ServedModel]) -> list[ServedModel]:
        """Picks the earliest candidates that make room, and no more. It picks none if all are too few."""
        if not self._fits(memory, without=candidates):
            return []
        victims = candidates
        for spared in reversed(candidates):
            fewer = [model for model in victims if model is not spared]
            if self._fits(memory, without=fewer):
                victims = fewer
        return victims

    async def _unload(self, model: ServedModel, reason: str) -> None:
        async_engine = self._engines.pop(model)
        runtime = model.detach()
        backend = weakref.ref(runtime.engine.backend)
        try:
            await async_engine.close()
        finally:
            closing = self._executor.submit(runtime.close)
        del async_engine, runtime
        try:
            await asyncio.shield(asyncio.wrap_future(closing))
        except Exception:
            log.exception("%r did not close cleanly", model.name)
        # Its parts refer to each other, so only the collector frees them. A thread may still be at work for a
        # client that has left.
        for _ in range(_MOST_COLLECTIONS):
            await self._in_thread(gc.collect)
            if backend() is None:
                break
            await asyncio.sleep(_POLL_SECONDS)
        await self._in_thread(trim_heap)
        log.info("Unloaded %r, %s.", model.name, reason)

    async def _in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._loop.run_in_executor(self._executor, function, *arguments)


def stopped() -> RequestError:
    return RequestError("The server has stopped. Send the request again.", status=503)


def load_failure(name: str, error: BaseException) -> RequestError:
    """Logs why a model cannot be loaded, and words that for a client, who is not told where its files lie."""
    fault = f"The model {name!r} cannot be loaded"
    if not isinstance(error, ModelError | SettingsError | MemoryError):
        log.error("%s", fault, exc_info=error)
        return RequestError(f"{fault}. The server's log has the cause.", "model", "model_load_failed", 500)
    log.warning("%s: %s", fault, error)
    if isinstance(error, MemoryError):
        return RequestError(f"{fault} now, for lack of memory: {error}.", "model", "model_load_failed", 503)
    cause = ModelError(Path(error.source).name, error.cause) if isinstance(error, ModelError) else error
    return RequestError(f"{fault}: {cause}.", "model", "model_load_failed")


def _admit_waiters(model: ServedModel) -> None:
    """Makes them users at once, so that the model cannot be unloaded again before they have run."""
    for waiter in model.waiters:
        if not waiter.done():
            model.users += 1
            waiter.set_result(None)
    model.waiters.clear()


def _refuse_waiters(model: ServedModel, error: RequestError) -> None:
    for waiter in model.waiters:
        if not waiter.done():
            # Each gets its own, since an error gathers a traceback and may be reworded.
            waiter.set_exception(RequestError(error.fault, error.param, error.code, error.status))
    model.waiters.clear()


def _close_unwanted(starting: "Future[Runtime]") -> None:
    if not starting.cancelled() and starting.exception() is None:
        starting.result().close()
