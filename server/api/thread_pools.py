"""Waiting, for a thread or for the engine, that ends when nobody is left to wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import Request

from octavo.server.decoding.grammar.matcher import Grammar
from octavo.server.decoding.grammar.workers import busy_with_grammars
from octavo.server.engine.async_engine import AsyncEngine
from octavo.server.errors import CLIENT_LEFT, RequestError

T = TypeVar("T")

LARGE_BODY = 1 << 15  # bytes


class Workers:
    """Threads for templates and tokenizing. Large requests have their own, and queue only there.

    So do quick and slow grammars, whose threads only wait for a worker process.
    """

    def __init__(self, async_engine: AsyncEngine) -> None:
        self._async_engine = async_engine
        self._small, self._large = (ThreadPoolExecutor(count, "octavo-intake") for count in (16, 2))
        self._quick_grammars = ThreadPoolExecutor(32, "octavo-grammar")
        self._slow_grammars = ThreadPoolExecutor(2, "octavo-grammar")

    async def run(self, http: Request, function: Callable[..., T], *arguments: Any) -> T:
        """Work that has not begun when its client leaves is never done."""
        pool = self._small if len(await http.body()) < LARGE_BODY else self._large
        return await self._run_in(pool, http, partial(function, *arguments))

    async def compile(self, http: Request, grammar: Grammar) -> None:
        """Compiles a grammar. A slow one that has waited too long for its turn gets a 429."""
        if await self._run_in(self._quick_grammars, http, grammar.compile_if_quick):
            return
        deadline = time.monotonic() + grammar.compile_seconds

        def compile_unless_late() -> None:
            if time.monotonic() > deadline:
                raise busy_with_grammars()
            grammar.compile()

        await self._run_in(self._slow_grammars, http, compile_unless_late)

    async def while_serving(self, work: Awaitable[T]) -> T:
        return await _unless(work, self._async_engine.ending())

    def close(self) -> None:
        for pool in (self._small, self._large, self._quick_grammars, self._slow_grammars):
            pool.shutdown(wait=False, cancel_futures=True)

    async def _run_in(self, pool: ThreadPoolExecutor, http: Request, function: Callable[[], T]) -> T:
        work = asyncio.get_running_loop().run_in_executor(pool, function)
        return await while_connected(http, self.while_serving(work))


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
