"""Gives each request a trace and an X-Request-Id, and finishes the trace however the request ends."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.server.api.errors import speaks_anthropic
from octavo.server.api.metrics import Metrics
from octavo.server.api.trace import SCOPE_KEY, RequestTrace
from octavo.server.errors import CLIENT_LEFT


class TracingMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        trace = RequestTrace(Headers(scope=scope).get("x-request-id", ""), self._metrics)
        scope[SCOPE_KEY] = trace
        id_headers = [(b"x-request-id", trace.id.encode())]
        if speaks_anthropic(scope):
            id_headers.append((b"request-id", trace.id.encode()))
        sent_status = 0

        async def traced_send(message: Message) -> None:
            nonlocal sent_status
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                message["headers"] = [*message.get("headers", ()), *id_headers]
            elif not message.get("more_body"):
                trace.status = trace.status or sent_status
            await send(message)

        try:
            return await self._app(scope, receive, traced_send)
        finally:
            trace.status = trace.status or CLIENT_LEFT  # the reply's end was never sent
            trace.finish(scope)
