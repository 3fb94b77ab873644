"""The state that the routes share: the model, the names that it is served under, and the engine."""

import logging
import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from octavo.server.api.thread_pools import ThreadPools
from octavo.server.engine.async_engine import AsyncEngine
from octavo.server.errors import RequestError
from octavo.server.protocol.anthropic.body import CountTokensBody
from octavo.server.protocol.fields import ModelBody
from octavo.server.protocol.pooling import PoolingBody
from octavo.server.protocol.tools import ChatFields
from octavo.server.runtime.startup import Runtime
from octavo.server.settings import HttpSettings

log = logging.getLogger("octavo")

# Clients choose the names of ignored fields, so those must not fill the log or the memory.
_MAX_LOGGED_FIELDS = 200
_MAX_FIELD_CHARACTERS = 80


def served_names(runtime: Runtime, settings: HttpSettings) -> list[str]:
    """Lists the names in --served-model-name, without "*". If there are none, it is the model's own."""
    names = [name for name in dict.fromkeys(settings.served_model_name) if name != "*"]
    return names or [runtime.model.name]


@dataclass
class Service:
    runtime: Runtime
    async_engine: AsyncEngine
    thread_pools: ThreadPools
    settings: HttpSettings
    start_time: int = field(default_factory=lambda: int(time.time()))
    open_requests: int = 0  # POSTs, from their first header to their reply's end
    is_behind_router: bool = False  # a router has asked for a prompt's tokens
    is_stopping: bool = False  # /health says 503, but requests are still taken
    _logged: set[tuple[str, str]] = field(default_factory=set)
    _has_warned_of_name: bool = False

    def accept(self, body: ModelBody) -> str:
        """Checks the model that a body names, and returns the name for the reply.

        It also logs each ignored field and each kind of hosted tool, the first time that it comes.
        """
        for name in body.model_extra or ():
            self._log_once("Ignoring the request field %r, now and from here on", name)
        for kind in body.hosted_tools if isinstance(body, ChatFields | CountTokensBody) else ():
            self._log_once("Leaving out the hosted tool %r, now and from here on", kind)
        if isinstance(body, PoolingBody):
            return self._pooling_model_name(body.model)
        return self.model_name(body.model)

    def model_name(self, requested: str | None) -> str:
        """Returns the name for a reply, or raises a 404 if the requested model is not served."""
        names = served_names(self.runtime, self.settings)
        if not requested or requested in names or "*" in self.settings.served_model_name:
            return requested or names[0]
        any_name = "start the server with --served-model-name '*' to accept any name"
        raise _not_served(requested, names, f", leave it out, or {any_name}")

    def _pooling_model_name(self, requested: str | None) -> str:
        """Like `model_name`, but even with "*" the reply has a name that the model is served under.

        One model's vectors and scores mean nothing beside another's, so they must not pass for them.
        """
        names = served_names(self.runtime, self.settings)
        if not requested or requested in names:
            return requested or names[0]
        if "*" not in self.settings.served_model_name:
            raise _not_served(requested, names, ", or leave it out")
        if not self._has_warned_of_name:
            self._has_warned_of_name = True
            log.warning(
                "A request asked %r for vectors or scores, and %r answered. The two models' cannot be mixed.",
                requested[:200],
                names[0],
            )
        return names[0]

    def _log_once(self, message: str, name: str) -> None:
        entry = (message, name[:_MAX_FIELD_CHARACTERS])
        if entry not in self._logged and len(self._logged) < _MAX_LOGGED_FIELDS:
            self._logged.add(entry)
            log.info(*entry)


def _not_served(requested: str, names: list[str], alternatives: str) -> RequestError:
    served = " or ".join(map(repr, names))
    message = f"The model {requested!r:.200} is not served here. Use {served}{alternatives}."
    return RequestError(message, "model", "model_not_found", 404)


async def _get_service(http_request: Request) -> Service:
    service: Service = http_request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_get_service)]  # FastAPI fills in a route's parameter of this type
