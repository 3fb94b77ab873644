"""POST /v1/chat/completions"""

from functools import partial

from fastapi import APIRouter, Request, Response
from pydantic import Field

from octavo.model.tokenizer import Tokenizer
from octavo.server.api.replies import Json, reply
from octavo.server.api.service import Served
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.request import Delta
from octavo.server.engine.request import Request as EngineRequest
from octavo.server.errors import RequestError
from octavo.server.protocol.logprobs import MOST_ALTERNATIVES, chat_logprobs
from octavo.server.protocol.messages import ChatMessage, Content, for_template
from octavo.server.protocol.openai.choices import ChoiceFormat, ChoicesDialect
from octavo.server.protocol.refusals import GenerationBody
from octavo.server.protocol.structured import ResponseFormat, StructuredOutputs, content_rule
from octavo.server.protocol.tools import ChatFields, Effort
from octavo.server.protocol.validation import RequestModel, documented, read_body
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.text.chat import Chat
from octavo.server.text.reply_formats.parser import CallDelta

router = APIRouter()


class Prediction(RequestModel):
    content: Content = ""


class ChatBody(GenerationBody, ChatFields):
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: Integer | None = Field(None, ge=1)
    max_completion_tokens: Integer | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MOST_ALTERNATIVES)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    reasoning_effort: Effort | None = None
    prediction: Prediction = Prediction()

    def to_chat(self) -> Chat:
        return self.chat(for_template(self.messages), self.reasoning_effort)


@router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def create_chat_completion(http: Request, service: Served) -> Response:
    """Answers a conversation."""
    body = await read_body(http, ChatBody)
    model = service.accept(body)
    request = await service.workers.run(http, _request, body, service.runtime.request_builder)
    dialect = ChoicesDialect(
        _wording(service.runtime.model.tokenizer), model, request.choices, body.stream_options.include_usage
    )
    return await reply(http, service, request, dialect, stream=body.stream)


def _request(body: ChatBody, request_builder: RequestBuilder) -> EngineRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs: true.", "top_logprobs")
    return request_builder.chat(
        body.to_chat(),
        body.params(max_tokens=body.max_completion_tokens or body.max_tokens),
        content=content_rule("response_format", body.response_format, body.structured_outputs),
        logprobs=body.top_logprobs if body.logprobs else None,
        prediction=body.prediction.content,
    )


def _wording(tokenizer: Tokenizer) -> ChoiceFormat:
    return ChoiceFormat(
        "chatcmpl-",
        "chat.completion",
        "chat.completion.chunk",
        partial(_whole_choice, tokenizer),
        partial(_chunk_choices, tokenizer),
        first_choice=lambda index: _chunk_choice(index, {"role": "assistant", "content": ""}),
    )


def _whole_choice(tokenizer: Tokenizer, delta: Delta) -> Json:
    message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
    if delta.reasoning:
        message["reasoning_content"] = delta.reasoning
    if delta.calls:
        message |= {"content": delta.text or None, "tool_calls": list(map(_call, delta.calls))}
    logprobs = _logprobs(tokenizer, delta)
    return {
        "index": delta.index,
        "message": message,
        "logprobs": logprobs,
        "finish_reason": delta.finish_reason,
    }


def _chunk_choices(tokenizer: Tokenizer, delta: Delta) -> list[Json]:
    """Each kind of thing has a chunk to itself, as at OpenAI: some clients read only one from a chunk."""
    choices = [_chunk_choice(delta.index, {"reasoning_content": delta.reasoning})] if delta.reasoning else []
    if delta.text or delta.logprobs:
        choices.append(
            _chunk_choice(delta.index, {"content": delta.text}) | {"logprobs": _logprobs(tokenizer, delta)}
        )
    for call in delta.calls:
        choices.append(_chunk_choice(delta.index, {"tool_calls": [{"index": call.index, **_call(call)}]}))
    if delta.finish_reason:
        choices.append(_chunk_choice(delta.index, {}) | {"finish_reason": delta.finish_reason})
    return choices


def _chunk_choice(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


def _call(call: CallDelta) -> Json:
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(tokenizer: Tokenizer, delta: Delta) -> Json | None:
    return (
        None
        if delta.logprobs is None
        else {"content": chat_logprobs(delta.logprobs, tokenizer), "refusal": None}
    )
