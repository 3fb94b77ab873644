"""The body and the reply of /v1/chat/completions."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Self

from pydantic import Field, PrivateAttr

from octavo.model.tokenizer import Tokenizer
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.request import Delta, Request
from octavo.server.errors import RequestError
from octavo.server.protocol.content import Text
from octavo.server.protocol.fields import GenerationBody
from octavo.server.protocol.logprobs import MAX_TOP_LOGPROBS, chat_logprobs
from octavo.server.protocol.messages import ChatMessage, template_messages
from octavo.server.protocol.openai.calls import CallTranslator
from octavo.server.protocol.openai.choices import ChoiceFormat, ChoicesEncoder
from octavo.server.protocol.replies import Json, ReplyEncoder
from octavo.server.protocol.structured import ResponseFormat, StructuredOutputs, content_rule
from octavo.server.protocol.tools import ChatFields, ReasoningEffort
from octavo.server.protocol.validation import RequestModel
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.text.chat import Chat


class Prediction(RequestModel):
    content: Text = ""


class ChatBody(GenerationBody, ChatFields):
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: Integer | None = Field(None, ge=1)
    max_completion_tokens: Integer | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    reasoning_effort: ReasoningEffort | None = None
    prediction: Prediction = Prediction()
    system: Text = Field("", description="A system message to put before the others.")
    _offers_functions: bool = PrivateAttr(False)  # it has OpenAI's older `functions`, in place of `tools`

    def as_spelt(self, spellings: Mapping[str, str]) -> Self:
        self._offers_functions = spellings.get("tools") == "functions"
        if self._offers_functions and any(spec.type != "function" for spec in self.tools):
            raise RequestError("functions takes only functions. Use tools for other kinds.", "functions")
        return self

    @property
    def has_images(self) -> bool:
        return any(message.has_images for message in self.messages)

    def to_chat(self) -> Chat:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return self.build_chat(system + template_messages(self.messages), self.reasoning_effort)

    def to_request(self, request_builder: RequestBuilder) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs: true.", "top_logprobs")
        return request_builder.chat(
            self.to_chat(),
            self.to_sampling_params(max_tokens=self.max_completion_tokens or self.max_tokens),
            content=content_rule("response_format", self.response_format, self.structured_outputs),
            logprobs=self.top_logprobs if self.logprobs else None,
            prediction=self.prediction.content,
        )

    def reply_encoder(self, request: Request, model_name: str, tokenizer: Tokenizer) -> ReplyEncoder:
        calls = CallTranslator(self.toolbox())
        choice_format = ChoiceFormat(
            id_prefix="chatcmpl-",
            full_object="chat.completion",
            chunk_object="chat.completion.chunk",
            full_choice=partial(_full_choice, tokenizer, calls),
            chunk_choices=partial(_chunk_choices, tokenizer, calls),
            first_choice=lambda index: _chunk_choice(index, {"role": "assistant", "content": ""}),
        )
        if self._offers_functions:
            choice_format = _with_function_calls(choice_format)
        return ChoicesEncoder(
            choice_format, model_name, request.num_choices, self.stream_options.include_usage
        )


def _full_choice(tokenizer: Tokenizer, calls: CallTranslator, delta: Delta) -> Json:
    message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
    if delta.reasoning:
        message["reasoning_content"] = delta.reasoning
    if delta.calls:
        message["content"] = delta.text or None
        message["tool_calls"] = [calls.translate(delta.index, call).for_chat() for call in delta.calls]
    return {
        "index": delta.index,
        "message": message,
        "logprobs": _logprobs(tokenizer, delta),
        "finish_reason": delta.finish_reason,
    }


def _chunk_choices(tokenizer: Tokenizer, calls: CallTranslator, delta: Delta) -> list[Json]:
    """Splits a delta into its reasoning, its content, each tool call and its finish reason.

    Each has a chunk to itself, as at OpenAI, because some clients read only one of them from a chunk.
    """
    index = delta.index
    choices = []
    if delta.reasoning:
        choices.append(_chunk_choice(index, {"reasoning_content": delta.reasoning}))
    if delta.text or delta.logprobs:
        choices.append(_chunk_choice(index, {"content": delta.text}, logprobs=_logprobs(tokenizer, delta)))
    for call in delta.calls:
        tool_call = {"index": call.index, **calls.translate(index, call).for_chat()}
        choices.append(_chunk_choice(index, {"tool_calls": [tool_call]}))
    if delta.finish_reason:
        choices.append(_chunk_choice(index, {}, finish_reason=delta.finish_reason))
    return choices


def _chunk_choice(
    index: int, message_delta: Json, *, logprobs: Json | None = None, finish_reason: str | None = None
) -> Json:
    return {"index": index, "delta": message_delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _with_function_calls(choice_format: ChoiceFormat) -> ChoiceFormat:
    """Makes the format of a reply to `functions`, which has one `function_call` in place of `tool_calls`."""

    def convert(choice: Json) -> Json:
        message = choice.get("message") or choice["delta"]
        for call in message.pop("tool_calls", ()):
            message["function_call"] = call["function"]
        if choice["finish_reason"] == "tool_calls":
            choice["finish_reason"] = "function_call"
        return choice

    return replace(
        choice_format,
        full_choice=lambda delta: convert(choice_format.full_choice(delta)),
        chunk_choices=lambda delta: list(map(convert, choice_format.chunk_choices(delta))),
    )


def _logprobs(tokenizer: Tokenizer, delta: Delta) -> Json | None:
    if delta.logprobs is None:
        return None
    return {"content": chat_logprobs(delta.logprobs, tokenizer), "refusal": None}
