"""Gives each request an id, and at its end one log line and its share of the metrics."""

import logging
import re
import secrets
import time
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.server.api.metrics import Metrics
from octavo.server.engine.request import Delta, Usage
from octavo.server.errors import CLIENT_LEFT

log = logging.getLogger("octavo.requests")

_PLAIN_ID = re.compile(r"[A-Za-z0-9_.:=/+-]{1,128}")
_QUIET = ("/health", "/metrics", "/stats", "/", "/web/{name}")  # logged only when they fail


class Trace:
    def __init__(self, given_id: str, metrics: Metrics) -> None:
        self.id = given_id if _PLAIN_ID.fullmatch(given_id) else f"req_{secrets.token_hex(12)}"
        self.status = 0  # how it ended, which for a stream need not be the status that was sent
        self._metrics, self._arrived = metrics, time.perf_counter()
        self._first: float | None = None
        self._latest, self._usage = 0.0, Usage()

    def saw(self, deltas: list[Delta]) -> None:
        now = time.perf_counter()
        for delta in deltas:
            if delta.usage:
                self._usage += delta.usage
        if deltas[0].vector is not None:
            return
        if self._first is None:
            self._first = now - self._arrived
            self._metrics.first_token.observe(self._first)
        else:
            self._metrics.inter_token.observe(now - self._latest)
        self._latest = now

    def end(self, scope: Scope) -> None:
        # A label is the route's pattern, so that clients cannot make up new series.
        seconds, route = time.perf_counter() - self._arrived, getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(route, self.status).inc()
        self._metrics.duration.labels(route).observe(seconds)
        fields = {
            "id": self.id,
            "client": _plain((scope.get("client") or ["-"])[0]),
            "method": _plain(scope["method"]),
            "path": _plain(scope["path"]),
            "status": self.status,
            "ms": round(seconds * 1000, 1),
        }
        if self._first is not None:
            fields["first_token_ms"] = round(self._first * 1000, 1)
        if self._usage.prompt_tokens:
            fields |= {
                f"{n}_tokens": getattr(self._usage, f"{n}_tokens") for n in ("prompt", "cached", "completion")
            }
        is_quiet = route in _QUIET or route.endswith("/render")  # a router asks every replica, every time
        level = logging.DEBUG if is_quiet and self.status in (200, 304) else logging.INFO
        log.log(level, "request", extra={"fields": fields})


def trace_of(scope: Scope) -> Trace:
    trace: Trace = scope["octavo.trace"]
    return trace


class Tracing:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        trace = scope["octavo.trace"] = Trace(Headers(scope=scope).get("x-request-id", ""), self._metrics)
        sent_status = 0

        async def labelled(message: Message) -> None:
            nonlocal sent_status
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", trace.id.encode())]
            elif not message.get("more_body"):
                trace.status = trace.status or sent_status
            await send(message)

        try:
            return await self._app(scope, receive, labelled)
        finally:
            trace.status = trace.status or CLIENT_LEFT
            trace.end(scope)


def _plain(text: str) -> str:
    """A client's text, made unable to forge a log line or a field."""
    return quote(text[:100], safe="/:", errors="replace")
