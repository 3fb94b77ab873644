"""What goes into the engine and what comes out, whichever route or program asked."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from octavo.model.weights.types import Floats
from octavo.server.decoding.grammar.matcher import Grammar
from octavo.server.decoding.sampling.logprobs import Logprobs
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.errors import RequestError
from octavo.server.images.spans import PromptTile
from octavo.server.text.reply_formats.call_parser import ToolCallDelta
from octavo.server.text.reply_formats.reply_form import ReplyForm

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


class ReasoningBudget(NamedTuple):
    tokens: int
    closing: list[int]  # the tokens that the reply is then made to write

    def closing_after(self, reply: list[int]) -> list[int]:
        """Returns what is left to write, since the model may have begun the closing itself."""
        begun = [size for size in range(1, len(self.closing)) if reply[-size:] == self.closing[:size]]
        return self.closing[max(begun, default=0) :]


@dataclass(frozen=True, eq=False)
class Request:
    """Prompts and what to do with them. `RequestBuilder` has checked that the engine can run it."""

    prompts: list[list[int]]
    params: SamplingParams
    chat: bool = False  # the reply is a message, which may have reasoning and tool calls
    continues: bool = False  # that message began in the prompt
    tiles: list[PromptTile] = field(default_factory=list)  # of the images in a chat's one prompt
    form: ReplyForm = field(default_factory=ReplyForm)
    reasoning_budget: ReasoningBudget | None = None
    grammar: Grammar | None = None  # holds the reply to its form
    visible_tokens: frozenset[int] = (
        frozenset()
    )  # control tokens that are part of the form, and so are spelt out
    stop_tokens: dict[int, str] = field(default_factory=dict)  # the other control tokens that stops spell
    logprobs: int | None = None  # how many alternatives to give beside each token's own
    echoes: list[str] | None = None  # the prompts' texts, if the replies start with them
    prediction: list[int] = field(default_factory=list)  # what the reply may be much like
    task: Literal["generate", "embed", "classify"] = "generate"  # the others give a vector for each prompt
    pooling: str = "last"  # which rows make that vector: "mean", "cls" or "last"
    head: Callable[[Floats], Floats] | None = None  # the layers that follow pooling
    second_texts: list[int | None] | None = None  # where each prompt's second text starts, if they are pairs

    @property
    def num_choices(self) -> int:
        """The number of replies. They are indexed by prompt, and then by sample."""
        return len(self.prompts) * self.params.n

    def compiled(self) -> "Request":
        """Returns the request once its grammar, if it has one, is known to work. That can take seconds."""
        if self.grammar:
            self.grammar.compile()
        return self


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion's

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


class TokenLogprob(NamedTuple):
    token: int
    piece: bytes  # what it adds to the text
    offset: int  # in the choice's text, in characters
    score: Logprobs | None  # nothing predicts a prompt's first token


@dataclass(slots=True)
class Delta:
    """What is new in one choice. A whole reply is the deltas, merged."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None  # None only if they were not asked for
    finish_reason: FinishReason | None = None  # set in the choice's last delta, as is `usage`
    usage: Usage | None = None  # a prompt is counted with its first choice only
    vector: Floats | None = None  # pooled hidden states, or a classifier's logits
    stop_string: str | None = None  # the one that ended the choice, if any did

    @property
    def characters(self) -> int:
        return len(self.text) + len(self.reasoning) + sum(len(call.arguments) for call in self.calls)

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.calls or self.logprobs or self.finish_reason)


Indexed = TypeVar("Indexed", Delta, ToolCallDelta)


def merge(deltas: list[Delta]) -> list[Delta]:
    """Joins deltas into one for each choice, in order."""
    return [
        Delta(
            index,
            "".join(part.text for part in parts),
            "".join(part.reasoning for part in parts),
            merge_calls([call for part in parts for call in part.calls]),
            None if parts[0].logprobs is None else [each for part in parts for each in part.logprobs or ()],
            parts[-1].finish_reason,
            parts[-1].usage,
            parts[-1].vector,
            parts[-1].stop_string,
        )
        for index, parts in _by_index(deltas)
    ]


def merge_calls(calls: list[ToolCallDelta]) -> list[ToolCallDelta]:
    return [replace(parts[0], arguments="".join(p.arguments for p in parts)) for _, parts in _by_index(calls)]


def _by_index(deltas: list[Indexed]) -> list[tuple[int, list[Indexed]]]:
    groups: dict[int, list[Indexed]] = {}
    for delta in deltas:
        groups.setdefault(delta.index, []).append(delta)
    return sorted(groups.items())


def total_usage(deltas: list[Delta]) -> Usage:
    return sum((delta.usage for delta in deltas if delta.usage), Usage())


Event: TypeAlias = tuple[Request, Delta | RequestError]  # an error ends all of the request's choices
