"""Runs a request and sends its deltas to the client: as server-sent events, or collected into one reply.

Either way, a client that disconnects aborts its request.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import TypeAlias

import pydantic_core
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.background import BackgroundTask

from octavo.server.api.cancellation import while_connected
from octavo.server.api.errors import as_request_error
from octavo.server.api.service import Service
from octavo.server.api.trace import RequestTrace, trace_of
from octavo.server.engine.request import Delta, merge
from octavo.server.engine.request import Request as EngineRequest
from octavo.server.errors import RequestError
from octavo.server.protocol.anthropic.body import MessagesBody
from octavo.server.protocol.logprobs import check_logprob_count
from octavo.server.protocol.openai.chat import ChatBody
from octavo.server.protocol.openai.responses import ResponsesBody
from octavo.server.protocol.pooling import PoolingBody
from octavo.server.protocol.replies import Json, ReplyEncoder
from octavo.server.runtime.registry.served import Lease, Task
from octavo.server.settings import AppSettings

Steps: TypeAlias = AsyncGenerator[list[Delta]]  # a request's deltas from each step of the engine

_MAX_UNMERGED_DELTAS = 20_000  # each takes a hundred times the memory of its text
_LONG_TEXT_CHARACTERS = 1 << 20


async def conversation_response(
    http_request: Request,
    service: Service,
    body: ChatBody | ResponsesBody | MessagesBody,
    *,
    ping_data: str = "",
) -> Response:
    """Answers a conversation, in the protocol of its body."""
    lease = await service.lease(http_request, body, "chat")
    request = await service.thread_pools.run(http_request, body.to_request, lease.runtime.request_builder)
    encoder = body.reply_encoder(request, lease.name, lease.runtime.model.tokenizer)
    return await generation_response(
        http_request, service, lease, request, encoder, stream=body.stream, ping_data=ping_data
    )


async def generation_response(
    http_request: Request,
    service: Service,
    lease: Lease,
    request: EngineRequest,
    encoder: ReplyEncoder,
    *,
    stream: bool,
    ping_data: str = "",
) -> Response:
    """Answers a request for text. Its grammar is compiled first, so that a bad one gets an error status.

    A stream is kept alive with comments, or with `ping` events if there is `ping_data` for them.
    """
    if request.grammar:
        await service.thread_pools.compile_grammar(http_request, request.grammar)
    if not stream:
        return await _full_response(http_request, service, lease, request, encoder.full_reply)
    events = _stream_events(lease.async_engine.generate(request), encoder, trace_of(http_request.scope))

    async def abort() -> None:  # for a client that left while the events were waiting to be sent
        await events.aclose()

    return EventSourceResponse(
        events,
        sep="\n",
        ping=service.settings.keepalive_seconds,
        ping_message_factory=partial(ServerSentEvent, ping_data, event="ping", sep="\n")
        if ping_data
        else None,
        background=BackgroundTask(abort),
    )


async def pooling_response(
    http_request: Request, service: Service, body: PoolingBody, task: Task
) -> Response:
    """Answers a request for embeddings or scores."""
    lease = await service.lease(http_request, body, task)
    model = lease.runtime.model
    body.check_model(model)
    request_builder = lease.runtime.request_builder
    request = await service.thread_pools.run(http_request, body.to_request, request_builder, model)
    return await _full_response(http_request, service, lease, request, partial(body.reply, model, lease.name))


async def json_response(http_request: Request, service: Service, build: Callable[[], object]) -> Response:
    """Answers a request that needs no step of the engine. The reply is built and encoded on a thread."""
    return await service.thread_pools.run(http_request, lambda: JSONResponse(build()))


async def _full_response(
    http_request: Request,
    service: Service,
    lease: Lease,
    request: EngineRequest,
    build: Callable[[list[Delta]], Json],
) -> Response:
    steps = lease.async_engine.generate(request)
    collecting = _collect(steps, trace_of(http_request.scope), service.settings)
    choices = await while_connected(http_request, collecting)

    def encode() -> bytes:
        return pydantic_core.to_json(build(choices))

    # Encoding many numbers, or megabytes of text, takes long enough to stall other streams.
    has_numbers = choices[0].logprobs or choices[0].vector is not None
    is_long = has_numbers or sum(choice.characters for choice in choices) > _LONG_TEXT_CHARACTERS
    content = await service.thread_pools.run(http_request, encode) if is_long else encode()
    return Response(content, media_type="application/json")


async def _stream_events(steps: Steps, encoder: ReplyEncoder, trace: RequestTrace) -> AsyncGenerator[bytes]:
    """Yields each step's events as one write. The status has been sent, so an error becomes events too."""
    async with aclosing(steps):
        try:
            if start := b"".join(encoder.start_events()):
                yield start
            async for deltas in steps:
                trace.record_step(deltas)
                yield b"".join(event for delta in deltas for event in encoder.delta_events(delta))
            yield b"".join(encoder.end_events())
        except Exception as error:
            request_error = as_request_error(error)
            trace.status = request_error.status
            yield b"".join(encoder.error_events(request_error))


async def _collect(steps: Steps, trace: RequestTrace, limits: AppSettings) -> list[Delta]:
    """Merges the deltas into one for each choice, and aborts a reply that outgrows the limits."""
    collected: list[Delta] = []
    num_unmerged = 0
    num_logprobs = 0
    num_characters = 0
    async with aclosing(steps):
        async for deltas in steps:
            trace.record_step(deltas)
            scores = (each.score for delta in deltas for each in delta.logprobs or ())
            num_logprobs += sum(1 + len(score.top) for score in scores if score)
            num_characters += sum(delta.characters for delta in deltas)
            check_logprob_count(num_logprobs, limits)
            if num_characters > limits.max_reply_bytes:
                message = f"The reply has over {limits.max_reply_bytes:,} bytes of text."
                raise RequestError(message, hint="Stream it, ask for less, or raise --max-reply-bytes.")
            collected += deltas
            num_unmerged += len(deltas)
            if num_unmerged > _MAX_UNMERGED_DELTAS:
                collected = merge(collected)
                num_unmerged = 0
    return merge(collected)
