"""Threads for work that would stall the event loop: parsing, chat templates, tokenizing and grammars."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import Request

from octavo.server.api.cancellation import while_connected, while_serving
from octavo.server.decoding.grammar.matcher import Grammar
from octavo.server.decoding.grammar.workers import busy_with_grammars
from octavo.server.runtime.registry import Registry

T = TypeVar("T")

LARGE_BODY_BYTES = 1 << 15
STORED_BYTES_KEY = (
    "octavo.stored_bytes"  # in a request's scope: the size of the stored items that it refers to
)
HAS_IMAGES_KEY = "octavo.has_images"  # in a request's scope


class ThreadPools:
    """Runs a request's slow work. Large requests have a pool of their own, so small ones never wait for them.

    Quick and slow grammars are kept apart in the same way. Their threads only wait for a worker process.
    Requests with images are kept apart too, since even a small one may wait for a host or for a decoder.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._small_requests = ThreadPoolExecutor(16, "octavo-request")
        self._large_requests = ThreadPoolExecutor(2, "octavo-request")
        self._image_requests = ThreadPoolExecutor(8, "octavo-request")
        self._quick_grammars = ThreadPoolExecutor(32, "octavo-grammar")
        self._slow_grammars = ThreadPoolExecutor(2, "octavo-grammar")

    async def run(self, http_request: Request, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` on a thread. If the client leaves before the call begins, it is never made."""
        size = len(await http_request.body()) + http_request.scope.get(STORED_BYTES_KEY, 0)
        is_small = size < LARGE_BODY_BYTES
        pool = self._small_requests if is_small else self._large_requests
        if http_request.scope.get(HAS_IMAGES_KEY):
            pool = self._image_requests
        return await self._run_in(pool, http_request, partial(function, *arguments))

    async def compile_grammar(self, http_request: Request, grammar: Grammar) -> None:
        """Compiles a grammar. A slow one that has waited too long for its turn gets a 429."""
        if await self._run_in(self._quick_grammars, http_request, grammar.compile_if_quick):
            return
        deadline = time.monotonic() + grammar.compile_seconds

        def compile_unless_late() -> None:
            if time.monotonic() > deadline:
                raise busy_with_grammars()
            grammar.compile()

        await self._run_in(self._slow_grammars, http_request, compile_unless_late)

    def close(self) -> None:
        requests = (self._small_requests, self._large_requests, self._image_requests)
        for pool in (*requests, self._quick_grammars, self._slow_grammars):
            pool.shutdown(wait=False, cancel_futures=True)

    async def _run_in(self, pool: ThreadPoolExecutor, http_request: Request, function: Callable[[], T]) -> T:
        work = asyncio.get_running_loop().run_in_executor(pool, function)
        return await while_connected(http_request, while_serving(self._registry, work))
