"""The reply that completions and chat share: an envelope around a list of choices."""

import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from octavo.server.engine.request import Delta, Usage, total_usage
from octavo.server.errors import RequestError
from octavo.server.protocol.replies import Json, error_object, sse_event

_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True)
class ChoiceFormat:
    """What differs between a completion's reply and a chat's."""

    id_prefix: str
    full_object: str  # the `object` field of a reply that is not streamed
    chunk_object: str  # and of a stream's chunks
    full_choice: Callable[[Delta], Json]
    chunk_choices: Callable[[Delta], list[Json]]  # each goes in a chunk of its own
    first_choice: Callable[[int], Json] | None = None  # what opens each choice of a stream, by its index


class ChoicesEncoder:
    """The `ReplyEncoder` of completions and chat."""

    def __init__(
        self, choice_format: ChoiceFormat, model_name: str, num_choices: int, include_usage: bool
    ) -> None:
        self._format = choice_format
        self._num_choices = num_choices
        self._include_usage = include_usage
        self._envelope = {
            "id": choice_format.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model_name,
        }
        self._usage = Usage()

    def full_reply(self, choices: list[Delta]) -> Json:
        return {
            **self._envelope,
            "object": self._format.full_object,
            "choices": (self._format.full_choice(choice) for choice in choices),
            "usage": _usage(total_usage(choices)),
        }

    def start_events(self) -> Iterator[bytes]:
        if self._format.first_choice:
            for index in range(self._num_choices):
                yield self._chunk([self._format.first_choice(index)])

    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        if delta.usage:
            self._usage += delta.usage
        return (self._chunk([choice]) for choice in self._format.chunk_choices(delta))

    def end_events(self) -> Iterator[bytes]:
        if self._include_usage:
            yield self._chunk([], _usage(self._usage))
        yield _DONE

    def error_events(self, error: RequestError) -> Iterator[bytes]:
        yield sse_event(error_object(error))
        yield _DONE

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = {**self._envelope, "object": self._format.chunk_object, "choices": choices}
        if self._include_usage:
            chunk["usage"] = usage
        return sse_event(chunk)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
