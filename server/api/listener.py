"""The socket, and the HTTP server on it."""

import asyncio
import logging
import os
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI
from sse_starlette.sse import AppStatus

from octavo.server.errors import SettingsError
from octavo.server.settings import HttpSettings

log = logging.getLogger("octavo")


def listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first, since that is what most clients try for a name such as localhost.
        family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise SettingsError(
            f"cannot listen on {host!r} port {port}: {reason}; change --host or --port"
        ) from None
    # Connections inherit this. Without it, a token can wait 40 ms for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def local_url(listener: socket.socket) -> str:
    """An address at which this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    """A signal stops admission and lets running requests finish. A second one exits at once."""

    def __init__(self, app: FastAPI, settings: HttpSettings) -> None:
        self._app, self._drain_seconds = app, settings.drain_seconds
        AppStatus.enable_automatic_graceful_drain = False  # it would end each stream as if complete
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            # Clients drop an idle connection after about 5 s. Doing so too would race their next request.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=settings.drain_seconds + 3,  # for clients that do not read their error
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            log.info(
                "Stopping in at most %d s, when running requests end. Signal again to stop now.",
                self._drain_seconds,
            )
        asyncio.get_running_loop().call_later(self._drain_seconds, self._app.state.service.bridge.stop)
        await super().shutdown(sockets)
