"""Every failure, whatever raised it, reaches the client as OpenAI's error object."""

import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.server.errors import RequestError

log = logging.getLogger("octavo")

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_object(error: RequestError) -> dict[str, Any]:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: RequestError) -> JSONResponse:
    return JSONResponse(error_object(error), error.status, _HEADERS.get(error.status))


def for_client(error: Exception) -> RequestError:
    """The cause of an unforeseen error goes only to the log."""
    if isinstance(error, RequestError):
        return error
    log.error("A request failed", exc_info=error)
    return RequestError("The server failed on this request. Its log has the cause.", status=500)


def install_error_handlers(app: FastAPI) -> None:
    """Call it before adding other middleware, so that errors pass through that too."""
    app.add_exception_handler(HTTPException, _respond_to_routing)
    app.add_middleware(_Errors)


class _Errors:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = scope["type"] != "http"

        async def watched(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except Exception as error:
            if has_begun:
                raise
            await error_response(for_client(error))(scope, receive, send)


async def _respond_to_routing(http: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    return JSONResponse(error_object(_routing_error(http, error)), error.status_code, error.headers)


def _routing_error(http: Request, error: HTTPException) -> RequestError:
    if error.status_code == 404:
        routes = ", ".join(http.app.openapi()["paths"])
        return RequestError(
            f"There is no route {http.url.path}. The routes are {routes}.", None, "unknown_url", 404
        )
    if error.status_code == 405 and error.headers:
        return RequestError(f"{http.url.path} takes {error.headers['Allow']}, not {http.method}.", status=405)
    return RequestError(error.detail, status=error.status_code)
