"""Every failure, whatever raised it, reaches the client as OpenAI's error object."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from octavo.server.errors import RequestError


def error_object(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def install_error_handlers(app: FastAPI) -> None:
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(http: Request, error: Exception) -> JSONResponse:
    headers = None
    if isinstance(error, HTTPException):
        headers, error = error.headers, _routing_error(http, error)
    elif not isinstance(error, RequestError):  # uvicorn logs it
        error = RequestError("The server failed on this request. Its log has the cause.", status=500)
    return JSONResponse(error_object(error), error.status, headers)


def _routing_error(http: Request, error: HTTPException) -> RequestError:
    if error.status_code == 404:
        routes = ", ".join(http.app.openapi()["paths"])
        return RequestError(
            f"There is no route {http.url.path}. The routes are {routes}.", None, "unknown_url", 404
        )
    if error.status_code == 405 and error.headers:
        return RequestError(f"{http.url.path} takes {error.headers['Allow']}, not {http.method}.", status=405)
    return RequestError(error.detail, status=error.status_code)
