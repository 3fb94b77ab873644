"""Cancels a request's work when its client disconnects, or when the server stops."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from fastapi import Request

from octavo.server.errors import CLIENT_LEFT, RequestError
from octavo.server.runtime.registry import Registry

T = TypeVar("T")


async def while_connected(http_request: Request, work: Awaitable[T]) -> T:
    """Awaits `work`, unless the client disconnects first. The body must have been read."""
    return await _race(work, _wait_for_disconnect(http_request))


async def while_serving(registry: Registry, work: Awaitable[T]) -> T:
    """Awaits `work`, unless the server stops first."""
    return await _race(work, registry.ending())


async def _wait_for_disconnect(http_request: Request) -> RequestError:
    while (await http_request.receive())["type"] != "http.disconnect":
        pass
    return RequestError("The client has left.", status=CLIENT_LEFT)


async def _race(work: Awaitable[T], interruption: Awaitable[RequestError]) -> T:
    """Returns the result of `work`, or raises that of `interruption` if it comes first."""
    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(interruption)
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise watching.result()
    finally:
        working.cancel()
        watching.cancel()
        del working, watching  # an error's traceback holds this frame, and they would hold the error
