"""Turns the arguments of `LLM`'s methods into engine requests, with their grammars compiled.

Where one item of a batch is refused, the error says which.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from pydantic import Field

from octavo.server.decoding.sampling.params import Integer, SamplingParams
from octavo.server.engine.request import Request
from octavo.server.errors import RequestError
from octavo.server.library.arguments import validate_arguments
from octavo.server.library.errors import error_prefix
from octavo.server.library.images import with_images_as_urls
from octavo.server.library.options import ValidatedOptions
from octavo.server.protocol.fields import Prompts
from octavo.server.protocol.messages import ChatMessage, template_messages
from octavo.server.protocol.pooling import TruncationFields
from octavo.server.protocol.validation import RequestModel
from octavo.server.runtime.request_builder import RequestBuilder

BatchParams: TypeAlias = SamplingParams | Sequence[SamplingParams] | None  # for all, or one for each


class _PromptsArgument(RequestModel):
    prompts: Prompts


class _MessagesArgument(RequestModel):
    messages: list[ChatMessage] = Field(min_length=1)


class EmbeddingOptions(TruncationFields):
    dimensions: Integer | None = None


def validate_prompts(prompts: object) -> list[str | list[int]]:
    """Makes a list of one prompt, or of any iterable of them. Unlike in a body, there may be none."""
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        prompts = list(prompts)
    if prompts == []:
        return []
    return validate_arguments(_PromptsArgument, prompts=prompts).prompts


def completion_requests(
    builder: RequestBuilder, prompts: list[str | list[int]], params: BatchParams, options: ValidatedOptions
) -> list[Request]:
    """Builds a request for each prompt, or one for all if they share params, so a grammar compiles once."""
    if prompts and not isinstance(params, Sequence):
        try:
            return [completion_request(builder, prompts, params, options)]
        except RequestError as error:
            if error.param == "prompt" and len(prompts) > 1:
                # Building them one by one raises the same error, with the prompt's number.
                each_params = [_params_or_default(params)] * len(prompts)
                completion_requests(builder, prompts, each_params, ValidatedOptions())
            raise
    requests = []
    for number, own_params in enumerate(_params_for_each(params, len(prompts))):
        with error_prefix(f"Prompt {number}: " if len(prompts) > 1 else ""):
            requests.append(completion_request(builder, [prompts[number]], own_params, options))
    return requests


def completion_request(
    builder: RequestBuilder, prompts: list[str | list[int]], params: object, options: ValidatedOptions
) -> Request:
    request = builder.completion(
        prompts, _params_or_default(params), content=options.to_rule(), logprobs=options.logprobs
    )
    return request.compiled()


def chat_requests(
    builder: RequestBuilder, messages: object, params: BatchParams, options: ValidatedOptions
) -> list[Request]:
    """Builds a request for each conversation. `messages` is one conversation, or a list of them."""
    if isinstance(messages, list | tuple) and all(isinstance(each, list | tuple) for each in messages):
        requests = []
        for number, own_params in enumerate(_params_for_each(params, len(messages))):
            with error_prefix(f"Conversation {number}: "):
                requests.append(chat_request(builder, messages[number], own_params, options))
        return requests
    (own_params,) = _params_for_each(params, 1)
    return [chat_request(builder, messages, own_params, options)]


def chat_request(
    builder: RequestBuilder, messages: object, params: object, options: ValidatedOptions
) -> Request:
    if isinstance(messages, str):
        raise RequestError('messages must be a list, like [{"role": "user", "content": ...}].', "messages")
    conversation = validate_arguments(_MessagesArgument, messages=with_images_as_urls(messages)).messages
    chat = options.build_chat(template_messages(conversation), options.reasoning_effort)
    request = builder.chat(
        chat, _params_or_default(params), content=options.to_rule(), logprobs=options.logprobs
    )
    return request.compiled()


def _params_or_default(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise TypeError(f"sampling_params must be a SamplingParams, not a {type(params).__name__}")
    return params or SamplingParams()


def _params_for_each(params: BatchParams, count: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, Sequence):
        return [params] * count
    if len(params) != count:
        raise RequestError(f"There are {count} prompts but {len(params)} sampling_params.", "sampling_params")
    return params
