"""What every protocol's replies are made of: JSON, server-sent events and the error object."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import pydantic_core

from octavo.server.engine.request import Delta
from octavo.server.errors import RequestError

Json: TypeAlias = dict[str, Any]


class ReplyEncoder(Protocol):
    """Encodes the deltas of one request in one protocol's format.

    A reply that is not streamed takes one call of `full_reply`. A stream takes `start_events`, then
    `delta_events` for each delta, and then `end_events`, or `error_events` as soon as the request fails.
    Those four return server-sent events that are ready to send.
    """

    def full_reply(self, choices: list[Delta]) -> Json:
        """Builds the body from one merged delta for each choice. It may be called off the event loop.

        A long list in the body may be an iterator, so that its items never exist all at once.
        """

    def start_events(self) -> Iterable[bytes]: ...
    def delta_events(self, delta: Delta) -> Iterable[bytes]: ...
    def end_events(self) -> Iterable[bytes]: ...
    def error_events(self, error: RequestError) -> Iterable[bytes]: ...


def sse_event(data: Json, name: str = "") -> bytes:
    """Encodes one server-sent event. It has an `event:` line only if it has a name."""
    name_line = f"event: {name}\n".encode() if name else b""
    return name_line + b"data: " + pydantic_core.to_json(data) + b"\n\n"


def error_object(error: RequestError) -> Json:
    """Builds OpenAI's error object, which every route uses."""
    if error.status >= 500:
        kind = "server_error"
    elif error.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
