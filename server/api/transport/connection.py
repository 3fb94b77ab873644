"""uvicorn's HTTP protocol, with a timeout for clients that stall."""

import asyncio
import contextlib
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

_CHECKS_PER_TIMEOUT = 4
_PROGRESS_BYTES = 1 << 16  # so that a trickle does not count as sending


class Connection(H11Protocol):
    """A connection that is dropped when its client stalls, in sending a request or in reading a reply.

    It builds on h11 even where httptools is installed, which would take headers of any size.
    """

    def __init__(self, timeout_seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._check_interval = timeout_seconds / _CHECKS_PER_TIMEOUT
        self._stalled_checks = 0  # checks in a row that have seen no progress
        self._received_bytes = 0  # of bodies, since they last counted as progress
        self._unsent_bytes = 0  # at the last check

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._check_interval, self._check_progress)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle and not self.cycle.response_started:  # a refused body is never progress
            self._received_bytes += len(data)
            if self._received_bytes >= _PROGRESS_BYTES:
                self._stalled_checks = 0
                self._received_bytes = 0
        super().data_received(data)

    def resume_writing(self) -> None:
        self._stalled_checks = 0
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._stalled_checks = 0
        super().on_response_complete()

    def shutdown(self) -> None:
        super().shutdown()
        # An idle client never answers TLS's close_notify.
        if self.scheme == "https" and self.transport.is_closing():
            self.loop.call_later(1, self.transport.abort)

    def send_400_response(self, msg: str) -> None:
        """Answers malformed HTTP. A request that is under way can have no reply of its own after that."""
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
        with contextlib.suppress(h11.LocalProtocolError):  # a reply has begun already
            super().send_400_response(msg)
        self.transport.close()

    def _unsupported_upgrade_warning(self) -> None:
        """Logs nothing, because some clients offer HTTP/2 with every request and do well without it."""

    def _check_progress(self) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        is_not_reading = 0 < self._unsent_bytes <= unsent_bytes
        self._unsent_bytes = unsent_bytes
        # Between requests, uvicorn's own timer runs.
        owes_request = self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not self.timeout_keep_alive_task
        if is_not_reading or owes_request:
            self._stalled_checks += 1
        else:
            self._stalled_checks = 0
        if self._stalled_checks > _CHECKS_PER_TIMEOUT:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self._check_interval, self._check_progress)
