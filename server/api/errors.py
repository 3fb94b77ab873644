"""Turns every failure, whatever raised it, into a response that holds the error object of its protocol."""

import logging
import re
from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.server.errors import RequestError
from octavo.server.protocol.anthropic import errors as anthropic_errors
from octavo.server.protocol.replies import error_object

log = logging.getLogger("octavo")

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# A base URL that wrongly ends in /v1 doubles it, and that client too must be able to read its 404.
_ANTHROPIC_PATH = re.compile(r"(/v1)*/messages(/|$)")
_SHARED_PATH = re.compile(r"(/v1)*/models(/|$)")


def speaks_anthropic(scope: Scope) -> bool:
    """Says whether a request is in Anthropic's protocol. Only a header tells on the routes that both have."""
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    if _SHARED_PATH.match(path):
        return "anthropic-version" in Headers(scope=scope)
    return bool(_ANTHROPIC_PATH.match(path))


def error_response(
    error: RequestError, scope: Scope, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    body = anthropic_errors.error_object(error) if speaks_anthropic(scope) else error_object(error)
    return JSONResponse(body, error.status, headers or _HEADERS_BY_STATUS.get(error.status))


def as_request_error(error: Exception) -> RequestError:
    """Returns the error that the client is to see. The cause of an unexpected one goes only to the log."""
    if isinstance(error, RequestError):
        return error
    log.error("A request failed", exc_info=error)
    return RequestError("The server failed on this request. Its log has the cause.", status=500)


def install_error_handlers(app: FastAPI) -> None:
    """Adds the handlers. Call it before adding other middleware, so that their responses pass through it."""
    app.add_exception_handler(HTTPException, _handle_routing_error)
    app.add_middleware(_ErrorMiddleware)


class _ErrorMiddleware:
    """Answers an exception with an error response, unless a response has already started."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        can_respond = scope["type"] == "http"

        async def watched_send(message: Message) -> None:
            nonlocal can_respond
            can_respond = False
            await send(message)

        try:
            await self._app(scope, receive, watched_send)
        except Exception as error:
            if not can_respond:
                raise
            await error_response(as_request_error(error), scope)(scope, receive, send)


async def _handle_routing_error(http_request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    return error_response(_routing_error(http_request, error), http_request.scope, error.headers)


def _routing_error(http_request: Request, error: HTTPException) -> RequestError:
    path = http_request.url.path
    if error.status_code == 404:
        routes = ", ".join(http_request.app.openapi()["paths"])
        return RequestError(f"There is no route {path}. The routes are {routes}.", None, "unknown_url", 404)
    if error.status_code == 405 and error.headers:
        return RequestError(f"{path} takes {error.headers['Allow']}, not {http_request.method}.", status=405)
    return RequestError(error.detail, status=error.status_code)
