"""POST /v1/completions"""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, PlainValidator

from octavo.server.api.body import documented, read_body
from octavo.server.api.choices import ChoicesDialect, Wording
from octavo.server.api.fields import GenerationBody
from octavo.server.api.replies import Json, reply
from octavo.server.api.service import Served
from octavo.server.decoding.params import Integer
from octavo.server.engine.request import Delta

router = APIRouter()


def _prompts(value: Any) -> list[str | list[int]]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) <= {int})

    if is_prompt(value) and value != []:
        return [value]
    if isinstance(value, list) and value and all(map(is_prompt, value)):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of one or more of those")


class CompletionBody(GenerationBody):
    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
    ]
    max_tokens: Integer = Field(16, ge=0)


@router.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def create_completion(http: Request, service: Served) -> Response:
    """Continues a text."""
    body = await read_body(http, CompletionBody)
    model, params = service.model_name(body.model), body.params(max_tokens=body.max_tokens)
    request = await asyncio.to_thread(service.runtime.intake.completion, body.prompt, params)
    dialect = ChoicesDialect(_WORDING, model, request.choices, body.stream_options.include_usage)
    return await reply(http, service.bridge.generate(request), dialect, stream=body.stream)


def _choice(delta: Delta) -> Json:
    return {"index": delta.index, "text": delta.text, "logprobs": None, "finish_reason": delta.finish_reason}


_WORDING = Wording("cmpl-", "text_completion", "text_completion", _choice, lambda delta: [_choice(delta)])
