"""Sends a request's deltas to the client: as server-sent events, or collected into one reply."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any, Protocol, TypeAlias

import pydantic_core
from fastapi import Request, Response
from sse_starlette import EventSourceResponse
from starlette.background import BackgroundTask

from octavo.server.api.errors import unexpected
from octavo.server.api.service import Service
from octavo.server.api.tracing import Trace, trace_of
from octavo.server.engine.request import Delta, merge
from octavo.server.engine.request import Request as EngineRequest
from octavo.server.errors import CLIENT_LEFT, RequestError

Json: TypeAlias = dict[str, Any]
Deltas: TypeAlias = AsyncGenerator[list[Delta]]


class Dialect(Protocol):
    """How one route words one reply. The methods for a stream return its events, ready to send."""

    def whole(self, choices: list[Delta]) -> Json: ...
    def opening(self) -> Iterable[bytes]: ...
    def events(self, delta: Delta) -> Iterable[bytes]: ...
    def closing(self) -> Iterable[bytes]: ...
    def failure(self, error: RequestError) -> Iterable[bytes]: ...


def event(data: Json, name: str = "") -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + pydantic_core.to_json(data) + b"\n\n"


async def reply(
    http: Request, service: Service, request: EngineRequest, dialect: Dialect, *, stream: bool
) -> Response:
    """Either way, a client that leaves aborts its request."""
    if stream:
        events = _events(service.bridge.generate(request), dialect, trace_of(http.scope))

        async def abort() -> None:  # for a client that left while the events were waiting to be sent
            await events.aclose()

        ping = service.settings.keepalive_seconds
        return EventSourceResponse(events, sep="\n", ping=ping, background=BackgroundTask(abort))
    return await whole_reply(http, service, request, dialect.whole)


async def whole_reply(
    http: Request, service: Service, request: EngineRequest, word: Callable[[list[Delta]], Json]
) -> Response:
    collecting = asyncio.create_task(_collect(service.bridge.generate(request), trace_of(http.scope)))
    leaving = asyncio.create_task(_disconnect(http))
    try:
        await asyncio.wait([collecting, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not collecting.done():
            return Response(status_code=CLIENT_LEFT)  # for the log alone
        choices = collecting.result()
        # Wording many numbers takes long enough to stall other streams.
        is_long = choices[0].logprobs or choices[0].vector is not None

        def encode() -> bytes:
            return pydantic_core.to_json(word(choices))

        return Response(
            await asyncio.to_thread(encode) if is_long else encode(), media_type="application/json"
        )
    finally:
        collecting.cancel()
        leaving.cancel()


async def _events(deltas: Deltas, dialect: Dialect, trace: Trace) -> AsyncGenerator[bytes]:
    async with aclosing(deltas):
        try:
            if opening := b"".join(dialect.opening()):
                yield opening
            async for batch in deltas:
                trace.saw(batch)
                yield b"".join(data for delta in batch for data in dialect.events(delta))
            yield b"".join(dialect.closing())
        except Exception as error:
            failure = error if isinstance(error, RequestError) else unexpected(error)
            trace.status = failure.status
            yield b"".join(dialect.failure(failure))


async def _collect(deltas: Deltas, trace: Trace) -> list[Delta]:
    collected = []
    async for batch in deltas:
        trace.saw(batch)
        collected += batch
    return merge(collected)


async def _disconnect(http: Request) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
