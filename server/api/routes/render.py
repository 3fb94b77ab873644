"""POST .../render beside each generating route, which returns the tokens of a request's prompt.

vllm-router asks every replica for these before it picks one. So they compile no grammar and take no step.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from octavo.server.api.body import openapi_body, read_body
from octavo.server.api.replies import json_response
from octavo.server.api.service import Service, ServiceDep
from octavo.server.protocol.anthropic.body import CountTokensBody
from octavo.server.protocol.fields import GenerationBody
from octavo.server.protocol.openai.chat import ChatBody
from octavo.server.protocol.openai.completions import CompletionBody
from octavo.server.protocol.openai.render import render_chat, render_prompts
from octavo.server.protocol.openai.responses import ResponsesBody
from octavo.server.runtime.request_builder import RequestBuilder

router = APIRouter()

B = TypeVar("B", bound=GenerationBody)


@router.post("/v1/completions/render", openapi_extra=openapi_body(CompletionBody))
async def render_completion(http_request: Request, service: ServiceDep) -> Response:
    """Returns the tokens of each prompt."""
    return await _respond(http_request, service, CompletionBody, render_prompts)


@router.post("/v1/chat/completions/render", openapi_extra=openapi_body(ChatBody))
async def render_chat_completion(http_request: Request, service: ServiceDep) -> Response:
    """Returns the tokens of a conversation."""
    return await _respond(http_request, service, ChatBody, render_chat)


@router.post("/v1/responses/render", openapi_extra=openapi_body(ResponsesBody))
async def render_response(http_request: Request, service: ServiceDep) -> Response:
    """Returns the tokens of a list of input items."""
    return await _respond(http_request, service, ResponsesBody, render_chat)


@router.post("/v1/messages/render", openapi_extra=openapi_body(CountTokensBody))
async def render_message(http_request: Request, service: ServiceDep) -> Response:
    """Returns the tokens of a conversation in Anthropic's form."""
    return await _respond(http_request, service, CountTokensBody, render_chat)


async def _respond(
    http_request: Request, service: Service, schema: type[B], render: Callable[[B, RequestBuilder], object]
) -> Response:
    service.is_behind_router = True
    body = await read_body(http_request, schema)
    lease = await service.lease(http_request, body, "completion" if schema is CompletionBody else "chat")
    return await json_response(http_request, service, partial(render, body, lease.runtime.request_builder))
