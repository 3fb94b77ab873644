"""What goes into the engine and what comes out, whichever route or program asked."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from octavo.server.decoding.params import SamplingParams
from octavo.server.errors import RequestError

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True, eq=False)
class Request:
    """Made by `Intake`, which has checked that the engine can run it."""

    prompts: list[list[int]]
    params: SamplingParams
    chat: bool = False  # the reply is a text of its own, and does not continue the prompt

    @property
    def choices(self) -> int:
        """They are numbered by prompt, then by sample."""
        return len(self.prompts) * self.params.n


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(slots=True)
class Delta:
    """What is new in one choice. A whole reply is the deltas, merged."""

    index: int
    text: str = ""
    finish_reason: FinishReason | None = None  # set in the choice's last delta, as is `usage`
    usage: Usage | None = None  # a prompt is counted with its first choice only


def merge(deltas: list[Delta]) -> list[Delta]:
    """One delta for each choice, in order."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.index, []).append(delta)
    return [
        Delta(index, "".join(part.text for part in parts), parts[-1].finish_reason, parts[-1].usage)
        for index, parts in sorted(by_choice.items())
    ]


def total_usage(deltas: list[Delta]) -> Usage:
    return sum((delta.usage for delta in deltas if delta.usage), Usage())


Event: TypeAlias = tuple[Request, Delta | RequestError]  # an error ends all of the request's choices
