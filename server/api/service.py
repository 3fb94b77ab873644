"""What the routes share: the model, the names that it answers to, and the way to the engine."""

import logging
import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from octavo.server.api.thread_pools import Workers
from octavo.server.engine.async_engine import AsyncEngine
from octavo.server.errors import RequestError
from octavo.server.protocol.refusals import ModelBody, PoolingBody
from octavo.server.runtime.startup import Runtime
from octavo.server.settings import HttpSettings

log = logging.getLogger("octavo")

_MOST_LOGGED = 200  # clients choose the names, so they must not fill the log or the memory


def served_names(runtime: Runtime, settings: HttpSettings) -> list[str]:
    return [name for name in dict.fromkeys(settings.served_model_name) if name != "*"] or [runtime.model.name]


@dataclass
class Service:
    runtime: Runtime
    async_engine: AsyncEngine
    workers: Workers
    settings: HttpSettings
    started: int = field(default_factory=lambda: int(time.time()))
    open_requests: int = 0  # POSTs, from their first header to their reply's end
    is_routed: bool = False  # a router has asked for a prompt's tokens
    is_leaving: bool = False  # /health says so, but requests are still taken
    _ignored: set[str] = field(default_factory=set)
    _has_warned_of_name: bool = False

    def accept(self, body: ModelBody) -> str:
        """Logs each ignored field the first time that it comes. Returns the model's name for the reply."""
        for name in body.model_extra or ():
            if name[:80] not in self._ignored and len(self._ignored) < _MOST_LOGGED:
                self._ignored.add(name[:80])
                log.info("Ignoring the request field %r, now and from here on", name[:80])
        if isinstance(body, PoolingBody):
            return self._pooling_name(body.model)
        return self.model_name(body.model)

    def model_name(self, asked: str | None) -> str:
        names = served_names(self.runtime, self.settings)
        if not asked or asked in names or "*" in self.settings.served_model_name:
            return asked or names[0]
        any_name = "start the server with --served-model-name '*' to accept any name"
        raise _not_served(asked, names, f", leave it out, or {any_name}")

    def _pooling_name(self, asked: str | None) -> str:
        """One model's vectors and scores mean nothing beside another's, so a reply never takes its name."""
        names = served_names(self.runtime, self.settings)
        if not asked or asked in names:
            return asked or names[0]
        if "*" not in self.settings.served_model_name:
            raise _not_served(asked, names, ", or leave it out")
        if not self._has_warned_of_name:
            self._has_warned_of_name = True
            log.warning(
                "A request asked %r for vectors or scores, and %r answered. The two models' cannot be mixed.",
                asked[:200],
                names[0],
            )
        return names[0]


def _not_served(asked: str, names: list[str], alternatives: str) -> RequestError:
    served = " or ".join(map(repr, names))
    message = f"The model {asked!r:.200} is not served here. Use {served}{alternatives}."
    return RequestError(message, "model", "model_not_found", 404)


async def _service(http: Request) -> Service:
    service: Service = http.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
