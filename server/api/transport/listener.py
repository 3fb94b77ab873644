"""The uvicorn server, and its graceful shutdown."""

import asyncio
import errno
import logging
import math
import os
import resource
import socket
import ssl
import time
from functools import partial
from types import FrameType
from typing import cast

import uvicorn
from fastapi import FastAPI
from sse_starlette.sse import AppStatus

from octavo.server.api.transport.connection import Connection
from octavo.server.settings import HttpSettings

log = logging.getLogger("octavo")

_NOTICE_SECONDS = 5  # for a router that checks /health every second, with a timeout of 3
# A client's pool must be the one to drop an idle connection, or the close can race with its next request.
# Go's keeps one for 90 s, and some proxies' for 120 s.
_KEEP_ALIVE_SECONDS = 130
_SECONDS_BETWEEN_WARNINGS = 60


class HttpServer(uvicorn.Server):
    """A server that drains at the first signal: it admits no more requests, and lets running ones finish.

    A second signal exits at once. One that comes within `echo_seconds` of the first is taken for a copy of
    it, which an MPI launcher may have passed on.
    """

    def __init__(
        self, app: FastAPI, settings: HttpSettings, tls: ssl.SSLContext | None = None, echo_seconds: float = 0
    ) -> None:
        self._app = app
        self._echo_seconds = echo_seconds
        self._echo_deadline = 0.0
        self._drain_seconds = settings.drain_seconds
        self._notice_seconds = min(_NOTICE_SECONDS, settings.drain_seconds)
        self._has_logged_router = False
        self._warned_of_files_at = -math.inf
        AppStatus.enable_automatic_graceful_drain = False  # it would end each stream as if complete
        config = uvicorn.Config(
            app,
            http=cast(type[Connection], partial(Connection, settings.client_timeout_seconds)),
            ws="none",
            server_header=False,
            log_config=None,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds + 3,  # for clients that do not read their error
        )
        config.load()
        config.ssl = tls
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            self._echo_deadline = time.monotonic() + self._echo_seconds
            self.should_exit = True
        elif time.monotonic() >= self._echo_deadline:
            os._exit(128 + sig)

    async def on_tick(self, counter: int) -> bool:
        """Runs the periodic checks. uvicorn calls this ten times a second."""
        self._log_router_once()
        self._warn_if_out_of_files()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._app.state.service.is_behind_router:
            await self._notify_router(self._notice_seconds)
        if self.server_state.tasks:
            log.info(
                "Stopping in at most %d s, when running requests end. Signal again to stop now.",
                self._drain_seconds,
            )
        asyncio.get_running_loop().call_later(self._drain_seconds, self._app.state.service.registry.stop)
        await super().shutdown(sockets)

    def _log_router_once(self) -> None:
        if self._app.state.service.is_behind_router and self._notice_seconds and not self._has_logged_router:
            self._has_logged_router = True
            log.info(
                "A /render route was called, as a router does. So when this server is told to stop, "
                "it will first serve for %d s more, with /health at 503.",
                self._notice_seconds,
            )

    def _warn_if_out_of_files(self) -> None:
        """Warns if there is no file descriptor left.

        It tries to open a file, since uvloop silently closes the connections that it cannot accept.
        """
        if time.monotonic() < self._warned_of_files_at + _SECONDS_BETWEEN_WARNINGS:
            return
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._warned_of_files_at = time.monotonic()
                log.warning(
                    "Out of file descriptors (%s), so new connections are dropped. %d are open, and the "
                    "limit on files is %d. Raise it with ulimit -n, or LimitNOFILE under systemd.",
                    error.strerror,
                    len(self.server_state.connections),
                    resource.getrlimit(resource.RLIMIT_NOFILE)[0],
                )

    async def _notify_router(self, seconds: float) -> None:
        """Goes on serving for a while, with /health at 503.

        A router sends requests until a health check fails, and does not retry all that find the port closed.
        """
        log.info(
            "Serving for %d s more, while the router learns of the stop. Signal again to stop now.", seconds
        )
        self._app.state.service.is_stopping = True
        await asyncio.sleep(seconds)
