"""The HTTP server, and how it stops."""

import asyncio
import logging
import os
import socket
import ssl
import time
from functools import partial
from types import FrameType
from typing import cast

import uvicorn
from fastapi import FastAPI
from sse_starlette.sse import AppStatus

from octavo.server.api.connection import Connection
from octavo.server.settings import HttpSettings

log = logging.getLogger("octavo")

_NOTICE_SECONDS = 5  # for a router that checks /health every second, with a timeout of 3


class HttpServer(uvicorn.Server):
    """A signal stops admission and lets running requests finish. A second one exits at once.

    One that comes within `echo_seconds` of the first is taken for a copy of it.
    """

    def __init__(
        self, app: FastAPI, settings: HttpSettings, tls: ssl.SSLContext | None = None, echo_seconds: float = 0
    ) -> None:
        self._echo_seconds, self._echoes_end = echo_seconds, 0.0
        self._app, self._drain_seconds = app, settings.drain_seconds
        AppStatus.enable_automatic_graceful_drain = False  # it would end each stream as if complete
        config = uvicorn.Config(
            app,
            http=cast(type[Connection], partial(Connection, settings.client_timeout_seconds)),
            ws="none",
            server_header=False,
            log_config=None,
            access_log=False,
            # Clients drop an idle connection after about 5 s. Doing so too would race their next request.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=settings.drain_seconds + 3,  # for clients that do not read their error
        )
        config.load()
        config.ssl = tls
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            self._echoes_end = time.monotonic() + self._echo_seconds
            self.should_exit = True
        elif time.monotonic() >= self._echoes_end:
            os._exit(128 + sig)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._app.state.service.is_routed:
            await self._give_notice(min(_NOTICE_SECONDS, self._drain_seconds))
        if self.server_state.tasks:
            log.info(
                "Stopping in at most %d s, when running requests end. Signal again to stop now.",
                self._drain_seconds,
            )
        asyncio.get_running_loop().call_later(self._drain_seconds, self._app.state.service.bridge.stop)
        await super().shutdown(sockets)

    async def _give_notice(self, seconds: float) -> None:
        """A router sends requests until a health check fails, and does not retry all that find no port."""
        log.info(
            "Serving for %d s more, while the router learns of the stop. Signal again to stop now.", seconds
        )
        self._app.state.service.is_leaving = True
        await asyncio.sleep(seconds)
