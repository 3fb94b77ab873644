"""The record of one HTTP request, which becomes its log line and its share of the metrics."""

import logging
import re
import secrets
import time
from urllib.parse import quote

from starlette.types import Scope

from octavo.server.api.metrics import Metrics
from octavo.server.api.service import MODEL_KEY
from octavo.server.engine.request import Delta, Usage

log = logging.getLogger("octavo.requests")

SCOPE_KEY = "octavo.trace"
_SAFE_ID = re.compile(r"[A-Za-z0-9_.:=/+-]{1,128}")
_QUIET_ROUTES = ("/health", "/metrics", "/stats", "/", "/web/{name}")  # at debug level, unless they fail


class RequestTrace:
    """What the log and the metrics say of one request."""

    def __init__(self, client_id: str, metrics: Metrics) -> None:
        """`client_id` is the X-Request-Id that the client sent. It is kept if it is safe to log."""
        self.id = client_id if _SAFE_ID.fullmatch(client_id) else f"req_{secrets.token_hex(12)}"
        self.status = 0  # how it ended, which for a stream need not be the status that was sent
        self._metrics = metrics
        self._arrival_time = time.perf_counter()
        self._time_to_first_token: float | None = None
        self._last_token_time = 0.0
        self._usage = Usage()

    def record_step(self, deltas: list[Delta]) -> None:
        """Adds up the usage in one step's deltas, and observes the latency of generated tokens."""
        now = time.perf_counter()
        for delta in deltas:
            if delta.usage:
                self._usage += delta.usage
        if deltas[0].vector is not None:
            return
        if self._time_to_first_token is None:
            self._time_to_first_token = now - self._arrival_time
            self._metrics.time_to_first_token.observe(self._time_to_first_token)
        else:
            self._metrics.inter_token_latency.observe(now - self._last_token_time)
        self._last_token_time = now

    def finish(self, scope: Scope) -> None:
        """Counts the request in the metrics, and writes its log line."""
        seconds = time.perf_counter() - self._arrival_time
        # A label is the route's pattern, so that clients cannot make up new series.
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(route, self.status).inc()
        self._metrics.request_duration.labels(route).observe(seconds)
        fields = {
            "id": self.id,
            "client": _escape((scope.get("client") or ["-"])[0]),
            "method": _escape(scope["method"]),
            "path": _escape(scope["path"]),
            "status": self.status,
            "ms": round(seconds * 1000, 1),
        }
        if (model := scope.get(MODEL_KEY)) is not None:
            fields["model"] = _escape(model)
            self._metrics.model_requests.labels(model, self.status).inc()
            if self._time_to_first_token is not None:
                self._metrics.model_time_to_first_token.labels(model).observe(self._time_to_first_token)
        if self._time_to_first_token is not None:
            fields["first_token_ms"] = round(self._time_to_first_token * 1000, 1)
        if self._usage.prompt_tokens:
            fields["prompt_tokens"] = self._usage.prompt_tokens
            fields["cached_tokens"] = self._usage.cached_tokens
            fields["completion_tokens"] = self._usage.completion_tokens
        # A router calls /render on every replica for every request.
        is_quiet = route in _QUIET_ROUTES or route.endswith("/render")
        level = logging.DEBUG if is_quiet and self.status in (200, 304) else logging.INFO
        log.log(level, "request", extra={"fields": fields})


def trace_of(scope: Scope) -> RequestTrace:
    trace: RequestTrace = scope[SCOPE_KEY]
    return trace


def _escape(text: str) -> str:
    """Shortens and escapes a client's text, so that it cannot forge a log line or a field."""
    return quote(text[:100], safe="/:", errors="replace")
