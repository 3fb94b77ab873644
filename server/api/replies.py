"""Sends a request's deltas to the client: as server-sent events, or collected into one reply."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any, Protocol, TypeAlias

import pydantic_core
from fastapi import Request, Response
from sse_starlette import EventSourceResponse
from starlette.background import BackgroundTask

from octavo.server.api.errors import for_client
from octavo.server.api.service import Service
from octavo.server.api.thread_pools import while_connected
from octavo.server.api.trace import Trace, trace_of
from octavo.server.engine.request import Delta, merge
from octavo.server.engine.request import Request as EngineRequest
from octavo.server.errors import RequestError
from octavo.server.settings import AppSettings

Json: TypeAlias = dict[str, Any]
Deltas: TypeAlias = AsyncGenerator[list[Delta]]

_MOST_UNMERGED = 20_000  # deltas, each of which takes a hundred times the memory of its text
_LONG_TEXT = 1 << 20  # characters


class Dialect(Protocol):
    """How one route words one reply. The methods for a stream return its events, ready to send.

    A long list in a whole reply may be an iterator, so that its items never exist all at once.
    """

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
    if request.grammar:
        await service.workers.compile(http, request.grammar)
    if stream:
        events = _events(service.async_engine.generate(request), dialect, trace_of(http.scope))

        async def abort() -> None:  # for a client that left while the events were waiting to be sent
            await events.aclose()

        ping = service.settings.keepalive_seconds
        return EventSourceResponse(events, sep="\n", ping=ping, background=BackgroundTask(abort))
    return await whole_reply(http, service, request, dialect.whole)


async def whole_reply(
    http: Request, service: Service, request: EngineRequest, word: Callable[[list[Delta]], Json]
) -> Response:
    deltas, settings = service.async_engine.generate(request), service.settings
    choices = await while_connected(http, _collect(deltas, trace_of(http.scope), settings))

    def encode() -> bytes:
        return pydantic_core.to_json(word(choices))

    # Wording many numbers, or megabytes of text, takes long enough to stall other streams.
    has_numbers = choices[0].logprobs or choices[0].vector is not None
    is_long = has_numbers or sum(choice.characters for choice in choices) > _LONG_TEXT
    return Response(
        await service.workers.run(http, encode) if is_long else encode(), media_type="application/json"
    )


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
            failure = for_client(error)
            trace.status = failure.status
            yield b"".join(dialect.failure(failure))


async def _collect(deltas: Deltas, trace: Trace, limits: AppSettings) -> list[Delta]:
    collected: list[Delta] = []
    unmerged = logprobs = characters = 0
    async with aclosing(deltas):
        async for batch in deltas:
            trace.saw(batch)
            scores = (each.score for delta in batch for each in delta.logprobs or ())
            logprobs += sum(1 + len(score.top) for score in scores if score)
            characters += sum(delta.characters for delta in batch)
            check_logprob_count(logprobs, limits)
            if characters > limits.max_reply_bytes:
                fault = f"The reply has over {limits.max_reply_bytes:,} bytes of text."
                raise RequestError(fault, hint="Stream it, ask for less, or raise --max-reply-bytes.")
            collected += batch
            unmerged += len(batch)
            if unmerged > _MOST_UNMERGED:
                collected = merge(collected)
                unmerged = 0
    return merge(collected)


def check_logprob_count(count: int, limits: AppSettings) -> None:
    if count > limits.max_reply_logprobs:
        fault = f"The reply has over {limits.max_reply_logprobs:,} log-probabilities."
        raise RequestError(fault, "logprobs", hint="Stream it, ask for fewer, or raise --max-reply-logprobs.")
