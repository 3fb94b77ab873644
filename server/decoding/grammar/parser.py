"""Compiles a grammar with llguidance, and follows one reply through it."""

import json
import re
import time
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits

from octavo.server.decoding.grammar.messages import Definition
from octavo.server.decoding.grammar.vocabulary import Vocabulary
from octavo.server.errors import RequestError

_LIMITS = LLParserLimits(verbose_errors=False)
_MOST_FORCED = 8  # no step takes more drafts


class _Alternative(NamedTuple):
    matcher: LLMatcher
    is_json: bool  # all of the request's rules in it are schemas, so a backslash there starts an escape


class Parser:
    """One reply's place in its grammar. Its methods raise RequestError."""

    def __init__(
        self, vocabulary: Vocabulary, alternatives: dict[str, _Alternative], compile_seconds: float
    ) -> None:
        self.compile_seconds = compile_seconds
        self._vocabulary = vocabulary
        self._alive = alternatives
        self._in_escape = False  # the reply ends in an odd number of backslashes

    def copy(self) -> "Parser":
        """Copies a parser that has taken no token. Copies share their lexer, and so what it has learnt."""
        copies = {name: each._replace(matcher=each.matcher.deep_copy()) for name, each in self._alive.items()}
        return Parser(self._vocabulary, copies, self.compile_seconds)

    def take(self, event: int | str) -> None:
        """Consumes a token, or rules out the alternative that a string names."""
        if isinstance(event, str):
            self._alive.pop(event, None)
        else:
            self._consume(event)

    def _consume(self, token: int) -> None:
        alias = self._vocabulary.aliases[self._in_escape].get(token)
        matching = {}
        for name, (matcher, is_json) in self._alive.items():
            needs_alias = is_json and alias is not None and not matcher.validate_tokens([token])
            if matcher.consume_token(alias if alias is not None and needs_alias else token):
                matching[name] = self._alive[name]
        self._alive = matching or self._alive
        self._check()
        piece = self._vocabulary.pieces[token]
        before = piece.rstrip(b"\\")
        is_odd = (len(piece) - len(before)) % 2 == 1
        self._in_escape = is_odd if before else self._in_escape != is_odd

    def allowed(self) -> tuple[bool, bytes, list[int]]:
        """Returns `complete`, `mask` and `forced`, as `Allowed` has them."""
        complete = all(each.matcher.is_stopped() for each in self._alive.values())
        first, *others = self._alive.values()
        # These come first, since the mask reuses them.
        forced = [] if others or complete else first.matcher.compute_ff_tokens()[:_MOST_FORCED]
        mask = self._mask(first)
        for other in others:
            either = int.from_bytes(mask, "little") | int.from_bytes(self._mask(other), "little")
            mask = either.to_bytes(len(mask), "little")
        self._check()
        return complete, mask, forced

    def _mask(self, alternative: _Alternative) -> bytes:
        mask = bytearray(alternative.matcher.compute_bitmask())
        if alternative.is_json:
            for token, alias in self._vocabulary.aliases[self._in_escape].items():
                if mask[alias >> 3] >> (alias & 7) & 1:
                    mask[token >> 3] |= 1 << (token & 7)
        return bytes(mask)

    def _check(self) -> None:
        for matcher, _ in self._alive.values():
            if matcher.is_error():
                raise RequestError(f"The grammar could not go on: {_reason(matcher)}.")


def compile_grammar(definition: Definition, vocabulary: Vocabulary) -> Parser:
    """Returns the parser of an empty reply. A RequestError names the rule that is at fault."""
    began = time.thread_time()
    rules = definition.rules
    named = [{"name": name, **rule.definition} for name, rule in rules.items()]
    alternatives = {}
    for name, lark in definition.alternatives.items():
        matcher = _matcher(vocabulary, {"lark_grammar": lark}, *named)
        if matcher.is_error():
            for rule in rules.values():
                if (alone := _matcher(vocabulary, rule.definition)).is_error():
                    raise RequestError(f"{rule.param} cannot be enforced: {_reason(alone)}.", rule.param)
            raise RequestError(f"The request's grammars cannot be enforced together: {_reason(matcher)}.")
        used = [rules[each] for each in re.findall(r"@(\w+)", lark) if each in rules]
        is_json = bool(used) and all(rule.is_json for rule in used)
        alternatives[name] = _Alternative(matcher, is_json)
    return Parser(vocabulary, alternatives, time.thread_time() - began)


def _matcher(vocabulary: Vocabulary, *grammars: dict[str, Any]) -> LLMatcher:
    text = json.dumps({"grammars": grammars})
    matcher = LLMatcher(vocabulary.llguidance, text, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some faults show only in a mask
    return matcher


def _reason(matcher: LLMatcher) -> str:
    """Words llguidance's error for the user. A panic for want of memory ends the worker, as an abort does."""
    error = matcher.get_error()
    if error.startswith("panic") and "memory" in error.lower():
        raise MemoryError
    reason = " ".join(re.split("<non-verbose/>|Traceback", error)[0].split())[:400].rstrip(".")
    return "no text can match it" if "NoExtension" in reason else reason
