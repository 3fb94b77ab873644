"""Follows a request's replies in the server's own process, which spares each token a worker's round trip.

That is only for a grammar that a worker has compiled quickly, and that is made of plain JSON schemas. Those
have no recursion that a token could set off and no regex, so llguidance's own limits bound each token's work.
"""

import time

from octavo.server.decoding.grammar.limits import TimeDebt
from octavo.server.decoding.grammar.messages import Allowed, Definition
from octavo.server.decoding.grammar.parser import Parser, compile_grammar
from octavo.server.decoding.grammar.vocabulary import Vocabulary

_MOST_COMPILE_SECONDS = 0.02  # since the engine's thread compiles it again


def may_run_locally(definition: Definition, first: Allowed) -> bool:
    """Says whether a grammar is safe to run here. `first` is a worker's answer to the definition."""
    return first.seconds <= _MOST_COMPILE_SECONDS and all(rule.is_plain for rule in definition.rules.values())


class LocalParsers:
    """A parser for each choice. Its methods raise RequestError."""

    def __init__(self, definition: Definition, vocabulary: Vocabulary) -> None:
        self.debt = TimeDebt()
        self._empty = compile_grammar(definition, vocabulary)
        self._parsers: dict[int, Parser] = {}

    def advance(self, choice: int, events: list[int | str]) -> Allowed:
        """Takes the last of a choice's events, or all of them if the choice is new here."""
        began = time.thread_time()
        if choice in self._parsers:
            events = events[-1:]
        else:
            self._parsers[choice] = self._empty.copy()
        parser = self._parsers[choice]
        for event in events:
            parser.take(event)
        allowed = parser.allowed()
        seconds = time.thread_time() - began
        self.debt.add(seconds)
        return Allowed(choice, *allowed, seconds)

    def forget(self, choice: int) -> None:
        self._parsers.pop(choice, None)
