"""POST /v1/completions"""

from typing import Annotated

import pydantic_core
from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from octavo.model.tokenizer import Tokenizer
from octavo.server.api.replies import Json, check_logprob_count, reply
from octavo.server.api.service import Served
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.request import Delta
from octavo.server.engine.request import Request as EngineRequest
from octavo.server.errors import RequestError
from octavo.server.protocol.logprobs import MOST_ALTERNATIVES, legacy_logprobs
from octavo.server.protocol.openai.choices import ChoiceFormat, ChoicesDialect
from octavo.server.protocol.refusals import GenerationBody, Prompts
from octavo.server.protocol.structured import ResponseFormat, StructuredOutputs, content_rule
from octavo.server.protocol.validation import documented, read_body
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.settings import AppSettings

router = APIRouter()


class CompletionBody(GenerationBody):
    prompt: Prompts
    max_tokens: Integer = Field(16, ge=0)
    logprobs: Annotated[Integer | None, BeforeValidator(lambda value: None if value is False else value)] = (
        Field(
            None,
            ge=0,
            le=MOST_ALTERNATIVES,
            description="How many of the likeliest tokens to list at each place.",
        )
    )
    echo: bool = False
    suffix: str = ""
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()


@router.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def create_completion(http: Request, service: Served) -> Response:
    """Continues a text."""
    body = await read_body(http, CompletionBody)
    model = service.accept(body)
    request = await service.workers.run(
        http, _request, body, service.runtime.request_builder, service.settings
    )
    dialect = ChoicesDialect(
        _wording(service.runtime.model.tokenizer), model, request.choices, body.stream_options.include_usage
    )
    return await reply(http, service, request, dialect, stream=body.stream)


def _request(body: CompletionBody, request_builder: RequestBuilder, limits: AppSettings) -> EngineRequest:
    request = request_builder.completion(
        body.prompt,
        body.params(max_tokens=body.max_tokens),
        content=content_rule("response_format", body.response_format, body.structured_outputs),
        logprobs=body.logprobs,
        echo=body.echo,
        suffix=body.suffix,
    )
    if request.echoes:
        _check_echoes(request, request.echoes, limits, stream=body.stream)
    return request


def _check_echoes(request: EngineRequest, echoes: list[str], limits: AppSettings, *, stream: bool) -> None:
    """Each choice repeats its prompt, so a small request can ask for a reply of any size."""
    n = request.params.n
    if n * sum(len(pydantic_core.to_json(echo)) for echo in echoes) > limits.max_reply_bytes:
        fault = f"The echoes of all the choices may come to at most {limits.max_reply_bytes:,} bytes."
        raise RequestError(fault, "echo", hint="Split the request, or raise --max-reply-bytes.")
    if request.logprobs is not None and not stream:
        scored = n * sum(len(prompt) - 1 for prompt in request.prompts)
        check_logprob_count(scored * (1 + request.logprobs), limits)


def _wording(tokenizer: Tokenizer) -> ChoiceFormat:
    def choice(delta: Delta) -> Json:
        logprobs = None if delta.logprobs is None else legacy_logprobs(delta.logprobs, tokenizer)
        return {
            "index": delta.index,
            "text": delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    return ChoiceFormat("cmpl-", "text_completion", "text_completion", choice, lambda delta: [choice(delta)])
