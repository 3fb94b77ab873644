"""Holds a reply to a grammar, token by token, with llguidance."""

import json
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from octavo.model.quant import Floats
from octavo.model.tokenizer import Tokenizer
from octavo.server.errors import RequestError
from octavo.server.threads import on_deep_stack

_LIMITS = LLParserLimits(verbose_errors=False)
_MOST_COMPILING = (
    2  # at once. A compile cannot be stopped, so one that is given up keeps its place to its end.
)
# For each byte of a bit mask, what to add to its eight logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_PENALTIES = np.where(_BITS, np.float32(0), np.float32(-np.inf))


@dataclass(frozen=True)
class Rule:
    """A grammar that came from one field of a request."""

    param: str
    definition: dict[str, Any]  # as llguidance takes it: {"json_schema": ...} or {"lark_grammar": ...}


class Matcher:
    """One reply's place in its grammar."""

    def __init__(self, alternatives: dict[str, LLMatcher]) -> None:
        self._alive = alternatives

    @property
    def complete(self) -> bool:
        return all(matcher.is_stopped() for matcher in self._alive.values())

    def mask(self, logits: Floats) -> None:
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._alive.values()]
        self._check()
        logits += _PENALTIES.take(np.bitwise_or.reduce(masks), axis=0).reshape(-1)[: len(logits)]

    def advance(self, token: int) -> None:
        self._alive = {name: m for name, m in self._alive.items() if m.consume_token(token)} or self._alive
        self._check()

    def forced(self) -> list[int]:
        first, *others = self._alive.values()
        return [] if others else first.compute_ff_tokens()

    def rule_out(self, name: str) -> None:
        self._alive.pop(name, None)

    def _check(self) -> None:
        for matcher in self._alive.values():
            if matcher.is_error():
                raise RequestError(f"The grammar could not go on: {_reason(matcher)}.")


@dataclass(frozen=True)
class Grammar:
    """A reply must match one of the alternatives.

    They are separate because llguidance's lexer never backs up, so in one grammar a JSON answer and a tool
    call that begin alike would shut each other out.
    """

    alternatives: dict[str, LLMatcher]

    def start(self) -> Matcher:
        return Matcher({name: matcher.deep_copy() for name, matcher in self.alternatives.items()})


class GrammarCompiler:
    """Safe to use from several threads. Compiling can take a second: keep it off the event loop."""

    def __init__(
        self, tokenizer: Tokenizer, markers: Mapping[str, int], longest: int, seconds: float
    ) -> None:
        """`markers` are control tokens that a grammar takes for the text that they spell.

        A rule may have `longest` characters. That bounds llguidance's recursion, which it does not check.
        """
        self._longest, self._seconds, self._places = longest, seconds, threading.Semaphore(_MOST_COMPILING)
        self._tokenizer, self._markers = tokenizer, markers
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def compile(self, alternatives: Mapping[str, str], rules: Mapping[str, Rule]) -> Grammar:
        """Each alternative is a Lark grammar, in which `@name` stands for one of the rules."""
        for rule in rules.values():
            if len(json.dumps(rule.definition, ensure_ascii=False)) > self._longest:
                hint = "The server's --max-schema-chars sets that."
                raise RequestError(
                    f"{rule.param} may have at most {self._longest:,} characters.", rule.param, hint=hint
                )
        self._loaded()
        if not self._places.acquire(timeout=self._seconds):
            raise RequestError(
                "The server is busy with other grammars. Try again shortly.", None, "server_overloaded", 429
            )
        compiling = on_deep_stack(lambda: self._compile(alternatives, rules))
        compiling.add_done_callback(lambda _: self._places.release())
        try:
            return compiling.result(self._seconds)
        except TimeoutError:
            param = next((rule.param for rule in rules.values()), None)
            hint = "Simplify it, or raise --max-grammar-seconds."
            raise RequestError(
                f"The grammar took over {self._seconds} s to compile.", param, hint=hint
            ) from None

    def _compile(self, alternatives: Mapping[str, str], rules: Mapping[str, Rule]) -> Grammar:
        named = [{"name": name, **rule.definition} for name, rule in rules.items()]
        matchers = {
            name: self._matcher({"lark_grammar": lark}, *named) for name, lark in alternatives.items()
        }
        if faulty := next((matcher for matcher in matchers.values() if matcher.is_error()), None):
            for rule in rules.values():
                if (alone := self._matcher(rule.definition)).is_error():
                    raise RequestError(f"{rule.param} cannot be enforced: {_reason(alone)}.", rule.param)
            raise RequestError(f"The request's grammars cannot be enforced together: {_reason(faulty)}.")
        return Grammar(matchers)

    def _matcher(self, *grammars: dict[str, Any]) -> LLMatcher:
        matcher = LLMatcher(self._loaded(), json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS)
        # Some faults show only in a mask. Copies share their lexer, so the engine's first step gains too.
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        return trial if trial.is_error() else matcher

    def _loaded(self) -> LLTokenizer:
        """Built on first use, since it takes up to a second and most servers never need it."""
        with self._lock:
            if self._vocabulary is None:
                if not (ends := sorted(self._tokenizer.end_tokens)):
                    raise RequestError("This model has no end token, so its output cannot be constrained.")
                wrapper = TokenizerWrapper(_Vocabulary(self._tokenizer, self._markers))
                self._vocabulary = LLTokenizer(wrapper, eos_token=ends)
            return self._vocabulary


class _Vocabulary:
    """The tokenizer as llguidance asks for it."""

    def __init__(self, tokenizer: Tokenizer, markers: Mapping[str, int]) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        self._at_markers = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self.tokens, self.bos_token_id = tokenizer.token_bytes, None
        self.eos_token_id = min(tokenizer.end_tokens)
        special = (tokenizer.control_tokens - set(markers.values())) | tokenizer.end_tokens
        self.special_token_ids = sorted(token for token in special if token < len(self.tokens))
        self._single_bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, forced: bytes) -> list[int]:
        """Text that a grammar forces is emitted in these tokens, the ones that the model knows it by."""
        tokens = []
        for part in self._at_markers.split(forced.decode()):
            tokens += (
                [self._markers[part]] if part in self._markers else self._tokenizer.encode_fragment(part)
            )
        if self._tokenizer.spell(tokens) == forced:
            return tokens
        return [
            self._single_bytes[byte] for byte in forced if byte in self._single_bytes
        ]  # it was normalized


def _reason(matcher: LLMatcher) -> str:
    reason = " ".join(matcher.get_error().partition("<non-verbose/>")[0].split())[:400].rstrip(".")
    return "no text can match it" if "NoExtension" in reason else reason
