"""What `LLM` returns."""

from dataclasses import dataclass, field

from octavo.model.tokenizer import Tokenizer
from octavo.server.engine.request import Delta, FinishReason, TokenLogprob, Usage
from octavo.server.protocol.logprobs import spelling


@dataclass(frozen=True)
class Logprob:
    """A token, and the logarithm of its probability before any temperature, penalty or grammar."""

    token_id: int
    text: str
    logprob: float
    top: list["Logprob"] = field(default_factory=list)  # the likeliest tokens in its place, likeliest first


@dataclass(frozen=True)
class ToolCall:
    """In a stream, a call comes in parts with the same index, and only the first has an id and a name."""

    index: int
    id: str | None
    name: str | None
    arguments: str  # JSON


@dataclass(frozen=True)
class Output:
    """One of a prompt's `n` choices or, in a stream, what is new in it."""

    index: int
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[Logprob] | None  # None unless they were asked for
    finish_reason: FinishReason | None  # in a stream, set only in a choice's last piece, as is `usage`
    usage: Usage | None  # the prompt is counted with the first choice only


@dataclass(frozen=True)
class Result:
    """The reply to one prompt or conversation."""

    prompt_token_ids: list[int] = field(repr=False)
    outputs: list[Output]
    usage: Usage

    @property
    def text(self) -> str:
        """Of the first choice."""
        return self.outputs[0].text


def output_of(delta: Delta, n: int, tokenizer: Tokenizer) -> Output:
    def logprob(entry: TokenLogprob) -> Logprob:
        assert entry.score is not None  # only an echoed prompt has a token with none
        top = [Logprob(token, spelling(tokenizer.token_bytes[token]), p) for token, p in entry.score.top]
        return Logprob(entry.token, spelling(entry.piece), entry.score.logprob, top)

    return Output(
        delta.index % n,
        delta.text,
        delta.reasoning,
        [ToolCall(call.index, call.id, call.name, call.arguments) for call in delta.calls],
        None if delta.logprobs is None else list(map(logprob, delta.logprobs)),
        delta.finish_reason,
        delta.usage,
    )
