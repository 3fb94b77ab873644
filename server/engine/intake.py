"""Turns prompts and messages into requests, and refuses what the engine could not honour."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from octavo.model.errors import ModelError
from octavo.model.loader import Model
from octavo.server.decoding.params import SamplingParams
from octavo.server.engine.request import Request
from octavo.server.errors import RequestError
from octavo.server.text.template import ChatTemplate

_MOST_CHOICES = 2048


class Intake:
    """Changes no state, so it can run on any thread. A long prompt is slow: keep it off the event loop."""

    def __init__(self, model: Model, template: ChatTemplate | None, context: int) -> None:
        self._tokenizer, self._vocab_size = model.tokenizer, model.plan.vocab_size
        self.template, self.context = template, context
        self._defaults = _sampling_defaults(model)

    def completion(self, prompts: Sequence[str | list[int]], params: SamplingParams) -> Request:
        if len(prompts) * params.n > _MOST_CHOICES:
            raise RequestError(
                f"Prompts times n may be at most {_MOST_CHOICES}. Split the request.", "prompt"
            )
        encoded = [self._tokenizer.encode(p) if isinstance(p, str) else p for p in prompts]
        return Request([self._checked(ids, params, "prompt") for ids in encoded], self._resolved(params))

    def chat(self, messages: list[dict[str, Any]], params: SamplingParams) -> Request:
        if self.template is None:
            message = "This model has no chat template. Use /v1/completions, or start with --chat-template."
            raise RequestError(message, "messages")
        ids = self._tokenizer.encode_escaped(self.template.render(self._escaped(messages)))
        return Request([self._checked(ids, params, "messages")], self._resolved(params), chat=True)

    def _escaped(self, value: Any) -> Any:
        match value:
            case str():
                return self._tokenizer.escape(value)
            case list():
                return [self._escaped(item) for item in value]
            case dict():
                return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return value

    def _resolved(self, params: SamplingParams) -> SamplingParams:
        self._check_tokens(list(params.logit_bias), "logit_bias")
        return params.model_copy(
            update={k: v for k, v in self._defaults.items() if k not in params.model_fields_set}
        )

    def _checked(self, prompt: list[int], params: SamplingParams, param: str) -> list[int]:
        if not prompt:
            if self._tokenizer.bos is None:
                raise RequestError("The prompt is empty, and this model has no token to start from.", param)
            prompt = [self._tokenizer.bos]
        if len(prompt) + (params.max_tokens != 0) > self.context:
            message = (
                f"This model's maximum context length is {self.context} tokens, reply included, but the "
                f"prompt alone has {len(prompt)} tokens. Shorten it."
            )
            raise RequestError(message, param, "context_length_exceeded")
        self._check_tokens(prompt, param)
        return prompt

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{param}: token ids go from 0 to {self._vocab_size - 1}, not {token}.", param
                )


def _sampling_defaults(model: Model) -> dict[str, Any]:
    stated = model.sampling_defaults
    try:
        defaults = SamplingParams(**{k: stated.values[k] for k in SamplingParams.model_fields if k in stated})
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(stated.source, f"damaged: {fault['loc'][0]}: {fault['msg']}") from None
    return defaults.model_dump(exclude_unset=True)
