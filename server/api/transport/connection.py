"""An HTTP connection that does not wait for ever on its client."""

import asyncio
import contextlib
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

_CHECKS = 4  # in one timeout
_PROGRESS_BYTES = 1 << 16  # so that a trickle does not count as sending


class Connection(H11Protocol):
    """It is dropped when its client stalls, in sending a request or in reading a reply.

    It builds on h11 even where httptools is installed, which would take headers of any size.
    """

    def __init__(self, patience: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._interval = patience / _CHECKS
        self._stalls = self._received = self._unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._interval, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle and not self.cycle.response_started:  # a refused body is never progress
            self._received += len(data)
            if self._received >= _PROGRESS_BYTES:
                self._stalls = self._received = 0
        super().data_received(data)

    def resume_writing(self) -> None:
        self._stalls = 0
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._stalls = 0
        super().on_response_complete()

    def shutdown(self) -> None:
        super().shutdown()
        if (
            self.scheme == "https" and self.transport.is_closing()
        ):  # an idle client never answers TLS's goodbye
            self.loop.call_later(1, self.transport.abort)

    def send_400_response(self, msg: str) -> None:
        """For malformed HTTP. A request that is under way can have no reply of its own after that."""
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
        with contextlib.suppress(h11.LocalProtocolError):  # a reply has begun already
            super().send_400_response(msg)
        self.transport.close()

    def _unsupported_upgrade_warning(self) -> None:
        """Some clients offer HTTP/2 with every request, and do well without it."""

    def _check(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_unread = 0 < self._unsent <= unsent
        # Between requests, uvicorn's own timer runs.
        is_awaited = self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not self.timeout_keep_alive_task
        self._stalls, self._unsent = self._stalls + 1 if is_unread or is_awaited else 0, unsent
        if self._stalls > _CHECKS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self._interval, self._check)
