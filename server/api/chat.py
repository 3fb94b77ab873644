"""POST /v1/chat/completions"""

import asyncio

from fastapi import APIRouter, Request, Response
from pydantic import Field

from octavo.server.api.body import documented, read_body
from octavo.server.api.choices import ChoicesDialect, Wording
from octavo.server.api.fields import GenerationBody
from octavo.server.api.messages import Message
from octavo.server.api.replies import Json, reply
from octavo.server.api.service import Served
from octavo.server.decoding.params import Integer
from octavo.server.engine.request import Delta

router = APIRouter()


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1)
    max_tokens: Integer | None = Field(None, ge=1)
    max_completion_tokens: Integer | None = Field(None, ge=1)


@router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def create_chat_completion(http: Request, service: Served) -> Response:
    """Answers a conversation."""
    body = await read_body(http, ChatBody)
    model = service.model_name(body.model)
    params = body.params(max_tokens=body.max_completion_tokens or body.max_tokens)
    messages = [message.for_template() for message in body.messages]
    request = await asyncio.to_thread(service.runtime.intake.chat, messages, params)
    dialect = ChoicesDialect(_WORDING, model, request.choices, body.stream_options.include_usage)
    return await reply(http, service.bridge.generate(request), dialect, stream=body.stream)


def _whole_choice(delta: Delta) -> Json:
    message = {"role": "assistant", "content": delta.text, "refusal": None}
    return {"index": delta.index, "message": message, "logprobs": None, "finish_reason": delta.finish_reason}


def _chunk_choice(index: int, change: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": finish_reason}


def _chunk_choices(delta: Delta) -> list[Json]:
    # The finish has a chunk to itself, as at OpenAI: some clients read no text from the chunk that has it.
    choices = [_chunk_choice(delta.index, {"content": delta.text})] if delta.text else []
    return [*choices, _chunk_choice(delta.index, {}, delta.finish_reason)] if delta.finish_reason else choices


_WORDING = Wording(
    "chatcmpl-",
    "chat.completion",
    "chat.completion.chunk",
    _whole_choice,
    _chunk_choices,
    first_choice=lambda index: _chunk_choice(index, {"role": "assistant", "content": ""}),
)
