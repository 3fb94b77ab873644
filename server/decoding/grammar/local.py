"""Follows a request's replies in the server's own process, which spares each token a worker's round trip.

That is only for a grammar that a worker has compiled quickly, and whose rules all have cheap tokens. If its
tokens turn out to be slow all the same, it goes back to a worker.
"""

import time

from octavo.server.decoding.grammar.limits import TimeDebt
from octavo.server.decoding.grammar.messages import Allowed, Definition
from octavo.server.decoding.grammar.parser import Parser, compile_grammar
from octavo.server.decoding.grammar.vocabulary import Vocabulary

_MOST_COMPILE_SECONDS = 0.02  # since the engine's thread compiles it again
# Every stream waits for these tokens, so they get less time than in a worker.
_SECONDS_PER_TOKEN = 0.001
_MOST_DEBT_SECONDS = 0.08


def may_run_locally(definition: Definition, first: Allowed) -> bool:
    """Says whether a grammar is safe to run here. `first` is a worker's answer to the definition."""
    return first.seconds <= _MOST_COMPILE_SECONDS and all(
        rule.has_cheap_tokens for rule in definition.rules.values()
    )


class LocalParsers:
    """A parser for each choice. Its methods raise RequestError."""

    def __init__(self, definition: Definition, vocabulary: Vocabulary) -> None:
        self._empty = compile_grammar(definition, vocabulary)
        self.debt = TimeDebt(_SECONDS_PER_TOKEN, _MOST_DEBT_SECONDS)
        self.debt.add(self._empty.compile_seconds)
        self._parsers: dict[int, Parser] = {}

    def advance(self, choice: int, event: int | str) -> Allowed:
        """Takes a choice's next event. A choice that is new here must be at its first."""
        began = time.thread_time()
        if choice not in self._parsers:
            self._parsers[choice] = self._empty.copy()
        parser = self._parsers[choice]
        parser.take(event)
        allowed = parser.allowed()
        seconds = time.thread_time() - began
        self.debt.add(seconds)
        return Allowed(choice, *allowed, seconds)

    def forget(self, choice: int) -> None:
        self._parsers.pop(choice, None)
