"""Waiting, for a thread or for the engine, that ends when nobody is left to wait."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request

from octavo.server.decoding.grammar.matcher import Grammar
from octavo.server.decoding.grammar.workers import MOST_WAITING_TO_COMPILE
from octavo.server.engine.bridge import Bridge
from octavo.server.errors import CLIENT_LEFT, RequestError

T = TypeVar("T")

LARGE_BODY = 1 << 15  # bytes


class Workers:
    """Threads for templates and tokenizing. Large requests have their own, and queue only there.

    So do grammars, whose threads only wait for a worker process. Slow grammars can never take all of those.
    """

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._small, self._large = (ThreadPoolExecutor(count, "octavo-intake") for count in (16, 2))
        self._grammars = ThreadPoolExecutor(2 * MOST_WAITING_TO_COMPILE, "octavo-grammar")

    async def run(self, http: Request, function: Callable[..., T], *arguments: Any) -> T:
        """Work that has not begun when its client leaves is never done."""
        pool = self._small if len(await http.body()) < LARGE_BODY else self._large
        work = asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
        return await while_connected(http, self.while_serving(work))

    async def compile(self, http: Request, grammar: Grammar) -> None:
        work = asyncio.get_running_loop().run_in_executor(self._grammars, grammar.compile)
        await while_connected(http, self.while_serving(work))

    async def while_serving(self, work: Awaitable[T]) -> T:
        return await _unless(work, self._bridge.ending())

    def close(self) -> None:
        for pool in (self._small, self._large, self._grammars):
            pool.shutdown(wait=False, cancel_futures=True)


async def while_connected(http: Request, work: Awaitable[T]) -> T:
    """The body must have been read."""

    async def leaving() -> RequestError:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        return RequestError("The client has left.", status=CLIENT_LEFT)

    return await _unless(work, leaving())


async def _unless(work: Awaitable[T], obstacle: Awaitable[RequestError]) -> T:
    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(obstacle)
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise watching.result()
    finally:
        working.cancel()
        watching.cancel()
        del working, watching  # an error's traceback holds this frame, and they would hold the error
