"""The server as an ASGI application, for a user's own program to mount or run."""

import asyncio
import math
import os
import weakref
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from octavo.server.api.app import build_app
from octavo.server.library.arguments import in_python_terms, refuse_unknown, settings_from
from octavo.server.runtime.startup import Runtime, start_runtime
from octavo.server.settings import DEFAULT_MODEL, AppSettings, EngineSettings, HttpSettings

Message: TypeAlias = MutableMapping[str, Any]


@dataclass
class _Engine:
    """Apart from the application, so that it can be closed once that is garbage."""

    runtime: Runtime | None
    halt: Callable[[], None] = lambda: None

    def close(self) -> None:
        runtime, self.runtime = self.runtime, None
        self.halt()
        if runtime is not None:
            runtime.close()


class Application:
    """A mounted application gets no lifespan. So it starts its engine at the first request on an event loop,
    and the loop's end stops it, as it cancels every task.
    """

    def __init__(self, runtime: Runtime, settings: HttpSettings) -> None:
        self._engine, self._settings = _Engine(runtime), settings
        self._loop: asyncio.AbstractEventLoop | None = None
        weakref.finalize(self, self._engine.close)  # also at exit, when no thread may be in compiled code

    async def __call__(
        self,
        scope: Message,
        receive: Callable[[], Awaitable[Message]],
        send: Callable[[Message], Awaitable[None]],
    ) -> None:
        if self._loop is not asyncio.get_running_loop():
            await self._start()
        if scope["type"] != "lifespan":
            return await self._app(scope, receive, send)
        async with self._lifespan:
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
        self._keeper.cancel()
        self._loop = None
        return await send({"type": "lifespan.shutdown.complete"})

    def close(self) -> None:
        """Ends the engine's threads for good. Requests get a 503, or on a new event loop an error."""
        self._engine.close()

    async def _start(self) -> None:
        """It never suspends, so two first requests cannot both start an engine."""
        if self._engine.runtime is None:
            raise RuntimeError("This application has been closed.")
        if self._loop is not None and self._loop.is_running():
            raise RuntimeError("This application already runs on another event loop.")
        self._engine.halt()
        app = self._app = build_app(self._engine.runtime, self._settings)
        self._loop, self._lifespan = asyncio.get_running_loop(), AsyncExitStack()
        await self._lifespan.enter_async_context(app.router.lifespan_context(app))
        self._engine.halt = app.state.service.async_engine.halt
        self._keeper = asyncio.create_task(_close_when_cancelled(self._lifespan))


async def _close_when_cancelled(lifespan: AsyncExitStack) -> None:
    """FastAPI nests a generator for each router. The loop would close them all at once, and they clash."""
    async with lifespan:
        await asyncio.sleep(math.inf)


def create_app(
    model: str | os.PathLike[str] = DEFAULT_MODEL, *, progress: bool = True, **settings: Any
) -> Application:
    """Loads `model`, and returns all that `octavo serve` serves, as an ASGI application.

    The keyword arguments are the command's flags, but for those of the listener and the log.
    """
    refuse_unknown(
        settings, [setting.name for group in (EngineSettings, AppSettings) for setting in fields(group)]
    )
    with in_python_terms():
        # Where it listens is the caller's business, so a Host is checked only if some are named.
        http = settings_from(HttpSettings, {"host": "0.0.0.0", **settings})
        runtime = start_runtime(os.fspath(model), settings_from(EngineSettings, settings), progress=progress)
    return Application(runtime, http)
