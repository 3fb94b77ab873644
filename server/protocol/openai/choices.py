"""The reply that completions and chat share: choices in an envelope. Only a choice's words differ."""

import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from octavo.server.api.errors import error_object
from octavo.server.api.replies import Json, event
from octavo.server.engine.request import Delta, Usage, total_usage
from octavo.server.errors import RequestError

_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True)
class ChoiceFormat:
    id_prefix: str
    whole_object: str
    chunk_object: str
    whole_choice: Callable[[Delta], Json]
    chunk_choices: Callable[[Delta], list[Json]]  # each goes in a chunk of its own
    first_choice: Callable[[int], Json] | None = None  # what opens each choice of a stream


class ChoicesDialect:
    def __init__(self, wording: ChoiceFormat, model: str, choices: int, include_usage: bool) -> None:
        self._wording, self._choices, self._include_usage = wording, choices, include_usage
        self._head = {
            "id": wording.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }
        self._usage = Usage()

    def whole(self, choices: list[Delta]) -> Json:
        worded = (self._wording.whole_choice(choice) for choice in choices)
        usage = _usage(total_usage(choices))
        return {**self._head, "object": self._wording.whole_object, "choices": worded, "usage": usage}

    def opening(self) -> Iterator[bytes]:
        if self._wording.first_choice:
            yield from (self._chunk([self._wording.first_choice(index)]) for index in range(self._choices))

    def events(self, delta: Delta) -> Iterator[bytes]:
        if delta.usage:
            self._usage += delta.usage
        return (self._chunk([choice]) for choice in self._wording.chunk_choices(delta))

    def closing(self) -> Iterator[bytes]:
        if self._include_usage:
            yield self._chunk([], _usage(self._usage))
        yield _DONE

    def failure(self, error: RequestError) -> Iterator[bytes]:
        yield event(error_object(error))
        yield _DONE

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = {**self._head, "object": self._wording.chunk_object, "choices": choices}
        return event({**chunk, "usage": usage} if self._include_usage else chunk)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
