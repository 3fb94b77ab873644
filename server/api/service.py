"""The state that the routes share: the models, and the threads for slow work."""

import logging
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from octavo.server.api.cancellation import while_connected
from octavo.server.api.thread_pools import ThreadPools
from octavo.server.protocol.anthropic.body import CountTokensBody
from octavo.server.protocol.fields import ModelBody
from octavo.server.protocol.tools import ChatFields
from octavo.server.runtime.registry import Registry
from octavo.server.runtime.registry.served import Lease, ServedModel, Task
from octavo.server.settings import HttpSettings

log = logging.getLogger("octavo")

LEASES_KEY = "octavo.leases"  # in a POST's scope: an exit stack, which is closed at the reply's end
MODEL_KEY = "octavo.model"  # likewise: the name of its model, on a server that has several

# Clients choose the names of ignored fields, so those must not fill the log or the memory.
_MAX_LOGGED_FIELDS = 200
_MAX_FIELD_CHARACTERS = 80


@dataclass
class Service:
    registry: Registry
    thread_pools: ThreadPools
    settings: HttpSettings
    start_time: int = field(default_factory=lambda: int(time.time()))
    open_requests: int = 0  # POSTs, from their first header to their reply's end
    is_behind_router: bool = False  # a router has asked for a prompt's tokens
    is_stopping: bool = False  # /health says 503, but requests are still taken
    _logged: set[tuple[str, str]] = field(default_factory=set)

    async def lease(self, http_request: Request, body: ModelBody, task: Task) -> Lease:
        """Finds the model that a body names, loads it if need be, and holds it until the reply's end.

        It also logs each ignored field and each kind of hosted tool, the first time that it comes.
        """
        for name in body.model_extra or ():
            self._log_once("Ignoring the request field %r, now and from here on", name)
        for kind in body.hosted_tools if isinstance(body, ChatFields | CountTokensBody) else ():
            self._log_once("Leaving out the hosted tool %r, now and from here on", kind)

        def note_model(model: ServedModel) -> None:
            if self.registry.has_several:
                http_request.scope[MODEL_KEY] = model.name

        leases: AsyncExitStack = http_request.scope[LEASES_KEY]
        leasing = leases.enter_async_context(self.registry.use(body.model, task, note_model))
        return await while_connected(http_request, leasing)

    def waiting_requests(self, model: ServedModel) -> int:
        """Counts a model's open requests that have no sequence in the batch.

        Until its body has been read, a request is known to be a model's only if there is no other.
        """
        num_open = model.users + len(model.waiters) if self.registry.has_several else self.open_requests
        return max(0, num_open - model.load.running)

    def _log_once(self, message: str, name: str) -> None:
        entry = (message, name[:_MAX_FIELD_CHARACTERS])
        if entry not in self._logged and len(self._logged) < _MAX_LOGGED_FIELDS:
            self._logged.add(entry)
            log.info(*entry)


async def _get_service(http_request: Request) -> Service:
    service: Service = http_request.app.state.service
    return service


ServiceDep = Annotated[Service, Depends(_get_service)]  # FastAPI fills in a route's parameter of this type
