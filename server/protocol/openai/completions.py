"""The body and the reply of /v1/completions."""

from functools import partial
from typing import Annotated, Any

import pydantic_core
from pydantic import BeforeValidator, Field

from octavo.model.tokenizer import Tokenizer
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.request import Delta, Request
from octavo.server.errors import RequestError
from octavo.server.protocol.fields import GenerationBody, Prompts
from octavo.server.protocol.logprobs import MAX_TOP_LOGPROBS, check_logprob_count, completion_logprobs
from octavo.server.protocol.openai.choices import ChoiceFormat, ChoicesEncoder
from octavo.server.protocol.replies import Json, ReplyEncoder
from octavo.server.protocol.structured import ResponseFormat, StructuredOutputs, content_rule
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.settings import AppSettings


def _false_as_none(value: Any) -> Any:
    return None if value is False else value


class CompletionBody(GenerationBody):
    prompt: Prompts
    max_tokens: Integer = Field(16, ge=0)
    logprobs: Annotated[Integer | None, BeforeValidator(_false_as_none)] = Field(
        None, ge=0, le=MAX_TOP_LOGPROBS, description="How many of the likeliest tokens to list at each place."
    )
    echo: bool = False
    suffix: str = ""
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()

    def to_request(self, request_builder: RequestBuilder, limits: AppSettings) -> Request:
        request = request_builder.completion(
            self.prompt,
            self.to_sampling_params(max_tokens=self.max_tokens),
            content=content_rule("response_format", self.response_format, self.structured_outputs),
            logprobs=self.logprobs,
            echo=self.echo,
            suffix=self.suffix,
        )
        if request.echoes:
            _check_echoes(request, request.echoes, limits, stream=self.stream)
        return request

    def reply_encoder(self, request: Request, model_name: str, tokenizer: Tokenizer) -> ReplyEncoder:
        choice_format = ChoiceFormat(
            id_prefix="cmpl-",
            full_object="text_completion",
            chunk_object="text_completion",
            full_choice=partial(_choice, tokenizer),
            chunk_choices=lambda delta: [_choice(tokenizer, delta)],
        )
        return ChoicesEncoder(
            choice_format, model_name, request.num_choices, self.stream_options.include_usage
        )


def _check_echoes(request: Request, echoes: list[str], limits: AppSettings, *, stream: bool) -> None:
    """Refuses a request whose echoed prompts would make the reply too large.

    Each choice repeats its prompt, so a small request can ask for a reply of any size.
    """
    n = request.params.n
    if n * sum(len(pydantic_core.to_json(echo)) for echo in echoes) > limits.max_reply_bytes:
        message = f"The echoes of all the choices may come to at most {limits.max_reply_bytes:,} bytes."
        raise RequestError(message, "echo", hint="Split the request, or raise --max-reply-bytes.")
    if request.logprobs is not None and not stream:
        scored_tokens = n * sum(len(prompt) - 1 for prompt in request.prompts)  # a first token has no score
        check_logprob_count(scored_tokens * (1 + request.logprobs), limits)


def _choice(tokenizer: Tokenizer, delta: Delta) -> Json:
    return {
        "index": delta.index,
        "text": delta.text,
        "logprobs": None if delta.logprobs is None else completion_logprobs(delta.logprobs, tokenizer),
        "finish_reason": delta.finish_reason,
    }
