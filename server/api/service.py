"""What the routes share: the model, the names that it answers to, and the way to the engine."""

import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from octavo.server.engine.bridge import Bridge
from octavo.server.engine.runtime import Runtime
from octavo.server.errors import RequestError
from octavo.server.settings import HttpSettings


def served_names(runtime: Runtime, settings: HttpSettings) -> list[str]:
    return [name for name in dict.fromkeys(settings.served_model_name) if name != "*"] or [runtime.model.name]


@dataclass(frozen=True)
class Service:
    runtime: Runtime
    bridge: Bridge
    settings: HttpSettings
    started: int = field(default_factory=lambda: int(time.time()))

    def model_name(self, asked: str | None) -> str:
        """The name for the reply."""
        names = served_names(self.runtime, self.settings)
        if not asked or asked in names or "*" in self.settings.served_model_name:
            return asked or names[0]
        message = (
            f"The model {asked!r:.200} is not served here. Use {' or '.join(map(repr, names))}, "
            "leave it out, or start the server with --served-model-name '*' to accept any name."
        )
        raise RequestError(message, "model", "model_not_found", 404)


async def _service(http: Request) -> Service:
    service: Service = http.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
