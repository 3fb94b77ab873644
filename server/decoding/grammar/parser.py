"""Compiles a grammar with llguidance, and follows one reply through it."""

import json
import re
import time

from llguidance import LLMatcher, LLParserLimits

from octavo.server.decoding.grammar.messages import Definition, Rule
from octavo.server.decoding.grammar.vocabulary import Vocabulary
from octavo.server.errors import RequestError

# After a comma, a row has an item or two for each key that may come next.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)
_MOST_FORCED = 8  # no step takes more drafts


class Parser:
    """One reply's place in its grammar. Its methods raise RequestError."""

    def __init__(self, alternatives: dict[str, LLMatcher], compile_seconds: float) -> None:
        self.compile_seconds = compile_seconds
        self._alive = alternatives

    def copy(self) -> "Parser":
        """Copies a parser that has taken no token. Copies share their lexer, and so what it has learnt."""
        return Parser({name: each.deep_copy() for name, each in self._alive.items()}, self.compile_seconds)

    def take(self, event: int | str) -> None:
        """Consumes a token, or rules out the alternative that a string names."""
        if isinstance(event, str):
            self._alive.pop(event, None)
        else:
            self._consume(event)

    def _consume(self, token: int) -> None:
        matching = {name: matcher for name, matcher in self._alive.items() if matcher.consume_token(token)}
        self._alive = matching or self._alive
        self._check()

    def allowed(self) -> tuple[bool, bytes, list[int]]:
        """Returns `complete`, `mask` and `forced`, as `Allowed` has them."""
        complete = all(each.is_stopped() for each in self._alive.values())
        first, *others = self._alive.values()
        # These come first, since the mask reuses them.
        forced = [] if others or complete else first.compute_ff_tokens()[:_MOST_FORCED]
        mask = first.compute_bitmask()
        for other in others:
            either = int.from_bytes(mask, "little") | int.from_bytes(other.compute_bitmask(), "little")
            mask = either.to_bytes(len(mask), "little")
        self._check()
        return complete, mask, forced

    def _check(self) -> None:
        for matcher in self._alive.values():
            if matcher.is_error():
                raise RequestError(f"The grammar could not go on: {_reason(matcher)}.")


def compile_grammar(definition: Definition, vocabulary: Vocabulary) -> Parser:
    """Returns the parser of an empty reply. A RequestError names the rule that is at fault."""
    began = time.thread_time()
    rules = definition.rules
    apart = [
        {"name": name, "lark_grammar": each.lark} for name, each in rules.items() if not each.is_linkable
    ]
    alternatives = {}
    for name, lark in definition.alternatives.items():
        matcher = _matcher(vocabulary, {"lark_grammar": _linked(lark, rules)}, *apart)
        if matcher.is_error():
            for rule in rules.values():
                if (alone := _matcher(vocabulary, {"lark_grammar": rule.lark})).is_error():
                    raise RequestError(f"{rule.param} cannot be enforced: {_reason(alone)}.", rule.param)
            raise RequestError(f"The request's grammars cannot be enforced together: {_reason(matcher)}.")
        alternatives[name] = matcher
    return Parser(alternatives, time.thread_time() - began)


def _linked(lark: str, rules: dict[str, Rule]) -> str:
    """Writes the rules that a grammar refers to into it, where that can be done.

    Each separate grammar costs llguidance about as much as a typical tool, and tools have much in common.
    """
    lines: dict[str, None] = {}

    def link(reference: re.Match[str]) -> str:
        name = reference[1]
        if name not in rules or not rules[name].is_linkable:
            return reference[0]
        lines.update(dict.fromkeys((name + rules[name].lark.removeprefix("start")).split("\n")))
        return f" {name}"

    return "\n".join([re.sub(r" @(\w+)", link, lark), *lines])


def _matcher(vocabulary: Vocabulary, *grammars: dict[str, str]) -> LLMatcher:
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
