"""The server as an ASGI application, for a user's own program to mount or run."""

import asyncio
import math
import os
import weakref
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from octavo.server.api.app import build_app
from octavo.server.library.arguments import refuse_unknown_keywords, settings_from
from octavo.server.library.errors import in_python_terms
from octavo.server.runtime.registry import Registry, start_registry
from octavo.server.runtime.registry.specs import model_specs
from octavo.server.settings import AppSettings, EngineSettings, HttpSettings, RegistrySettings

Message: TypeAlias = MutableMapping[str, Any]
ModelSource: TypeAlias = str | os.PathLike[str]


@dataclass
class _Resources:
    """What an application must close. It is a separate object, so that a finalizer can still reach it."""

    registry: Registry | None

    def close(self) -> None:
        registry = self.registry
        self.registry = None
        if registry is not None:
            registry.close()


class Application:
    """The ASGI application that `create_app` returns.

    A mounted application gets no lifespan events. So this one starts its engine at the first request on an
    event loop, and stops it when the loop ends and cancels every task.
    """

    def __init__(self, registry: Registry, settings: HttpSettings) -> None:
        self._resources = _Resources(registry)
        self._settings = settings
        self._loop: asyncio.AbstractEventLoop | None = None
        # This also runs at exit, when no thread may be in compiled code.
        weakref.finalize(self, self._resources.close)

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
        self._lifespan_task.cancel()
        self._loop = None
        return await send({"type": "lifespan.shutdown.complete"})

    def close(self) -> None:
        """Ends the engine's threads for good. Requests get a 503, or on a new event loop an error."""
        self._resources.close()

    async def _start(self) -> None:
        """Starts the engine on this event loop. It never suspends, so two requests cannot both do so."""
        if self._resources.registry is None:
            raise RuntimeError("This application has been closed.")
        if self._loop is not None and self._loop.is_running():
            raise RuntimeError("This application already runs on another event loop.")
        self._resources.registry.halt()
        app = build_app(self._resources.registry, self._settings)
        self._app = app
        self._loop = asyncio.get_running_loop()
        self._lifespan = AsyncExitStack()
        await self._lifespan.enter_async_context(app.router.lifespan_context(app))
        self._lifespan_task = asyncio.create_task(_close_when_cancelled(self._lifespan))


async def _close_when_cancelled(lifespan: AsyncExitStack) -> None:
    """Holds the lifespan open, and exits it in order when the event loop cancels this task.

    FastAPI nests a generator for each router. Otherwise the loop would close them all at once, and they
    would clash.
    """
    async with lifespan:
        await asyncio.sleep(math.inf)


def create_app(
    model: ModelSource | Sequence[ModelSource] | None = None,
    *more_models: ModelSource,
    progress: bool = True,
    **settings: Any,
) -> Application:
    """Loads one model or several, and returns all that `octavo serve` serves, as an ASGI application.

    The keyword arguments are the command's flags, but for those of the listener and the log.
    """
    groups = (EngineSettings, RegistrySettings, AppSettings)
    refuse_unknown_keywords(settings, [setting.name for group in groups for setting in fields(group)])
    first = [model] if isinstance(model, str | os.PathLike) else model or []
    sources = [os.fspath(source) for source in (*first, *more_models)]
    with in_python_terms():
        # The caller chooses where to listen, so Host is checked only if `allowed_host` names some.
        http_settings = settings_from(HttpSettings, {"host": "0.0.0.0", **settings})
        engine_settings = settings_from(EngineSettings, settings)
        registry_settings = settings_from(RegistrySettings, settings)
        sources = sources or registry_settings.default_models
        specs = model_specs(sources, engine_settings, http_settings.served_model_name)
        registry = start_registry(specs, registry_settings, engine_settings, progress=progress)
    return Application(registry, http_settings)
