"""What `LLM` returns."""

from dataclasses import dataclass, field

from octavo.model.tokenizer import Tokenizer
from octavo.server.engine.request import Delta, FinishReason, Request, TokenLogprob, Usage, total_usage
from octavo.server.protocol.logprobs import token_text


@dataclass(frozen=True)
class Logprob:
    """A token, and the logarithm of its probability before any temperature, penalty or grammar."""

    token_id: int
    text: str
    logprob: float
    top: list["Logprob"] = field(default_factory=list)  # the likeliest tokens in its place, likeliest first


@dataclass(frozen=True)
class ToolCall:
    """A function call that the model made.

    In a stream, a call comes in parts with the same index, and only the first has an id and a name.
    """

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
        """The text of the first choice."""
        return self.outputs[0].text


def to_results(request: Request, choices: list[Delta], tokenizer: Tokenizer) -> list[Result]:
    """Groups a request's finished choices by prompt."""
    n = request.params.n
    results = []
    for number, prompt in enumerate(request.prompts):
        own_choices = choices[number * n : (number + 1) * n]
        outputs = [to_output(choice, n, tokenizer) for choice in own_choices]
        results.append(Result(prompt, outputs, total_usage(own_choices)))
    return results


def to_output(delta: Delta, n: int, tokenizer: Tokenizer) -> Output:
    """Converts a delta, whose index counts the choices of all prompts, given `n` choices for each."""
    logprobs = None
    if delta.logprobs is not None:
        logprobs = [_to_logprob(entry, tokenizer) for entry in delta.logprobs]
    return Output(
        index=delta.index % n,
        text=delta.text,
        reasoning=delta.reasoning,
        tool_calls=[ToolCall(call.index, call.id, call.name, call.arguments) for call in delta.calls],
        logprobs=logprobs,
        finish_reason=delta.finish_reason,
        usage=delta.usage,
    )


def _to_logprob(entry: TokenLogprob, tokenizer: Tokenizer) -> Logprob:
    assert entry.score is not None  # only an echoed prompt has a token with none
    top = [
        Logprob(token, token_text(tokenizer.token_bytes[token]), logprob)
        for token, logprob in entry.score.top
    ]
    return Logprob(entry.token, token_text(entry.piece), entry.score.logprob, top)
