"""Refuses work that the server cannot take on, before its body is read or as soon as it is too large."""

from contextlib import AsyncExitStack

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.server.api.errors import error_response
from octavo.server.api.service import LEASES_KEY, Service
from octavo.server.errors import RequestError

# All the open requests' bodies together may be this many times the largest one allowed. Without that limit,
# a full queue of large bodies would take all memory.
_LARGEST_BODIES_AT_ONCE = 16
_SMALL_BODY_BYTES = 1 << 18  # a body up to this size is exempt, so large ones cannot shut it out


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._total_body_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        service: Service = scope["app"].state.service
        if refusal := _refusal(service, Headers(scope=scope).get("content-length", "")):
            return await error_response(refusal, scope)(scope, receive, send)
        max_bytes = service.settings.max_body_bytes
        max_total_bytes = _LARGEST_BODIES_AT_ONCE * max(max_bytes, 1 << 24)
        received = 0

        async def counted_receive() -> Message:
            nonlocal received
            message = await receive()
            size = len(message.get("body", b""))
            received += size
            self._total_body_bytes += size
            if received > max_bytes:
                raise _too_large(max_bytes)
            if size and received > _SMALL_BODY_BYTES and self._total_body_bytes > max_total_bytes:
                raise _overloaded("The server holds too many large requests.")
            return message

        service.open_requests += 1
        leases = scope[LEASES_KEY] = AsyncExitStack()
        try:
            return await self._app(scope, counted_receive, send)
        finally:
            service.open_requests -= 1
            self._total_body_bytes -= received
            await leases.aclose()


def _refusal(service: Service, content_length: str) -> RequestError | None:
    settings = service.settings
    if content_length.isdecimal() and int(content_length) > settings.max_body_bytes:
        return _too_large(settings.max_body_bytes)
    registry = service.registry
    # A model that is not loaded has no room, and it is a request that loads it.
    room = max(1, sum(model.load.room for model in registry.known()))
    if service.open_requests - room >= settings.max_waiting_requests:
        return _overloaded(f"The queue is full, with {settings.max_waiting_requests:,} requests waiting.")
    # Among several models, one's fault is no reason to refuse a request that may be for another.
    return registry.fault if registry.has_stopped or not registry.has_several else None


def _too_large(max_bytes: int) -> RequestError:
    message = f"The body may have at most {max_bytes:,} bytes. Shorten it, or raise --max-body-bytes."
    return RequestError(message, None, "request_too_large", 413)


def _overloaded(reason: str) -> RequestError:
    return RequestError(f"{reason} Try again shortly.", None, "server_overloaded", 429)
