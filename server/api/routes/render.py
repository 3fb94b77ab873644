"""POST .../render beside each generating route: the tokens of a request's prompt, as vLLM shapes them.

vllm-router asks every replica for these before it picks one. So they compile no grammar and take no step.
"""

from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from octavo.server.api.service import Served, Service
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.protocol.openai.chat import ChatBody
from octavo.server.protocol.openai.completions import CompletionBody
from octavo.server.protocol.openai.responses import ResponsesBody
from octavo.server.protocol.refusals import GenerationBody
from octavo.server.protocol.validation import documented, read_body
from octavo.server.runtime.request_builder import RequestBuilder

router = APIRouter()

B = TypeVar("B", bound=GenerationBody)


@router.post("/v1/completions/render", openapi_extra=documented(CompletionBody))
async def render_completion(http: Request, service: Served) -> Response:
    """The tokens of each prompt."""
    return await _render(http, service, CompletionBody, _prompts)


@router.post("/v1/chat/completions/render", openapi_extra=documented(ChatBody))
async def render_chat_completion(http: Request, service: Served) -> Response:
    """The tokens of a conversation."""
    return await _render(http, service, ChatBody, _conversation)


@router.post("/v1/responses/render", openapi_extra=documented(ResponsesBody))
async def render_response(http: Request, service: Served) -> Response:
    """The tokens of a list of input items."""
    return await _render(http, service, ResponsesBody, _conversation)


async def _render(
    http: Request, service: Service, shape: type[B], tokens: Callable[[B, RequestBuilder], Response]
) -> Response:
    service.is_routed = True
    body = await read_body(http, shape)
    service.accept(body)
    return await service.workers.run(http, tokens, body, service.runtime.request_builder)


def _prompts(body: CompletionBody, request_builder: RequestBuilder) -> Response:
    request = request_builder.completion(body.prompt, SamplingParams(max_tokens=0), suffix=body.suffix)
    return JSONResponse([{"token_ids": prompt} for prompt in request.prompts])


def _conversation(body: ChatBody | ResponsesBody, request_builder: RequestBuilder) -> Response:
    return JSONResponse({"token_ids": request_builder.chat_tokens(body.to_chat())})
