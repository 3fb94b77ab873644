"""Refuses work that the server cannot take on, before its body is read or as soon as it is too large."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.server.api.errors import error_response
from octavo.server.api.service import Service
from octavo.server.errors import RequestError

_LARGEST_BODIES_AT_ONCE = 16  # without this, a full queue of large bodies would take all memory
_SMALL_BODY = 1 << 18  # which large ones cannot shut out


class Admission:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._body_bytes = app, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        service: Service = scope["app"].state.service
        most, received = service.settings.max_body_bytes, 0
        if refusal := _refusal(service, Headers(scope=scope).get("content-length", "")):
            return await error_response(refusal)(scope, receive, send)

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            size = len(message.get("body", b""))
            received, self._body_bytes = received + size, self._body_bytes + size
            if received > most:
                raise _too_large(most)
            if (
                size
                and received > _SMALL_BODY
                and self._body_bytes > _LARGEST_BODIES_AT_ONCE * max(most, 1 << 24)
            ):
                raise _overloaded("The server holds too many large requests.")
            return message

        service.open_requests += 1
        try:
            return await self._app(scope, counted, send)
        finally:
            service.open_requests -= 1
            self._body_bytes -= received


def _refusal(service: Service, length: str) -> RequestError | None:
    settings = service.settings
    if length.isdecimal() and int(length) > settings.max_body_bytes:
        return _too_large(settings.max_body_bytes)
    if service.open_requests - service.async_engine.load.room >= settings.max_waiting_requests:
        return _overloaded(f"The queue is full, with {settings.max_waiting_requests:,} requests waiting.")
    return service.async_engine.fault


def _too_large(most: int) -> RequestError:
    message = f"The body may have at most {most:,} bytes. Shorten it, or raise --max-body-bytes."
    return RequestError(message, None, "request_too_large", 413)


def _overloaded(reason: str) -> RequestError:
    return RequestError(f"{reason} Try again shortly.", None, "server_overloaded", 429)
