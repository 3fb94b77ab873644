"""Tokenizes a request's prompts, within limits on the time and the memory that this takes."""

from collections.abc import Iterable
from typing import Any

from octavo.model.loader import Model
from octavo.server.errors import RequestError

_MOST_COUNTED = 1 << 18  # tokens that /tokenize always takes, since it is how a client finds an excess
# Tokenizing takes about a hundred times a text's size in memory, even if the text makes few tokens.
_LONGEST_TEXT = 1 << 21  # bytes, or the next constant for each token of the context if that is more
_BYTES_PER_TOKEN = 16


class PromptEncoder:
    """Tokenizes and checks prompts. Each method may raise RequestError, for the field that `param` names."""

    def __init__(self, model: Model, context: int, most_tokens: int) -> None:
        """`most_tokens` limits all the prompts of a request together."""
        self.context = context
        self.longest_text = max(_LONGEST_TEXT, _BYTES_PER_TOKEN * context)
        self._tokenizer = model.tokenizer
        self._vocab_size = model.plan.vocab_size
        self._most_tokens = most_tokens
        self._most_counted = max(_MOST_COUNTED, 2 * context)

    def text(self, text: str, param: str) -> list[int]:
        return self._tokenizer.encode(self.reject_if_too_long(text, param))

    def checked(self, prompt: list[int], param: str, *, has_reply: bool) -> list[int]:
        """Returns a prompt that the engine can run. An empty one becomes the BOS token."""
        if not prompt:
            if self._tokenizer.bos is None:
                raise RequestError("The prompt is empty, and this model has no token to start from.", param)
            prompt = [self._tokenizer.bos]
        if len(prompt) + has_reply > self.context:
            included = ", reply included" if has_reply else ""
            raise self._exceeds_context(f"{included}, but the input has {len(prompt)}", param)
        self.check_ids(prompt, param)
        return prompt

    def reject_if_too_long(self, text: str, param: str) -> str:
        """Refuses a text that cannot possibly fit the context, without tokenizing all of it."""
        if self._tokenizer.surely_exceeds(text[: self.longest_text], self.context):
            raise self.far_too_long(param)
        self.check_size(text, param, "context_length_exceeded")
        return text

    def reject_if_uncountable(self, text: str, param: str) -> str:
        """Refuses a text that is too long even to be counted."""
        self.check_size(text, param, None)
        if self._tokenizer.surely_exceeds(text, self._most_counted):
            self.check_countable(self._most_counted + 1, param)
        return text

    def check_image_tokens(self, tokens: int, param: str) -> None:
        if tokens > self.context:
            error = self._exceeds_context(f", but the images alone take {tokens}", param)
            hint = 'Send fewer, or use detail: "low" or --image-max-tokens.'
            raise RequestError(error.fault, param, error.code, hint=hint)

    def check_countable(self, tokens: int, param: str) -> None:
        if tokens > self._most_counted:
            raise RequestError(f"{param} has over {self._most_counted:,} tokens. Split it.", param)

    def check_ids(self, tokens: list[int], param: str, hint: str = "") -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                fault = f"{param}: token ids go from 0 to {self._vocab_size - 1}, not {token}."
                raise RequestError(fault, param, hint=hint)

    def check_total_text(self, texts: Iterable[Any], param: str) -> None:
        """Refuses more text than a request's prompts could need. A query or a suffix counts at each use."""
        if characters_in(texts) > _BYTES_PER_TOKEN * self._most_tokens:
            most = _BYTES_PER_TOKEN * self._most_tokens
            raise _too_much(f"{param}: a request may have at most {most:,} characters in all.", param)

    def check_total_tokens(self, tokens: int, param: str) -> None:
        if tokens > self._most_tokens:
            raise _too_much(
                f"{param}: a request may have at most {self._most_tokens:,} tokens in all.", param
            )

    def far_too_long(self, param: str) -> RequestError:
        return self._exceeds_context(", but the input has far more", param)

    def _exceeds_context(self, detail: str, param: str) -> RequestError:
        message = f"This model's maximum context length is {self.context} tokens{detail}. Shorten it."
        return RequestError(message, param, "context_length_exceeded")

    def check_size(self, text: str, param: str, code: str | None) -> None:
        if len(text) > self.longest_text or len(text.encode()) > self.longest_text:
            message = f"{param} may have at most {self.longest_text:,} bytes in one text. Shorten it."
            raise RequestError(message, param, code)


def characters_in(values: Iterable[Any]) -> int:
    """Adds up the strings among some values, at any depth. Token ids count for nothing."""
    total = 0
    for value in values:
        if isinstance(value, str):
            total += len(value)
        elif isinstance(value, dict):
            total += characters_in(value) + characters_in(value.values())
        elif isinstance(value, list | tuple):
            total += characters_in(value)
    return total


def _too_much(fault: str, param: str) -> RequestError:
    return RequestError(fault, param, hint="Split it, or raise --max-prompt-tokens.")
