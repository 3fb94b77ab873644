"""The choices that wait for their grammars' workers. A slow grammar delays only its own request."""

import time
from collections.abc import Iterator

from octavo.server.decoding.grammar.channel import Channel, wait_for
from octavo.server.decoding.grammar.matcher import Grammar
from octavo.server.engine.choice import Choice

# A choice that can go on, or one of a request whose grammar has failed, with the error.
Outcome = tuple[Choice, Exception | None]


class BlockedChoices:
    """Collects the workers' answers. The caller may add and drop choices between two outcomes."""

    def __init__(self) -> None:
        self._choices: dict[Grammar, dict[int, Choice]] = {}

    def __bool__(self) -> bool:
        return bool(self._choices)

    def add(self, choice: Choice) -> None:
        assert choice.request.grammar is not None
        self._choices.setdefault(choice.request.grammar, {})[choice.index] = choice

    def drop(self, grammar: Grammar) -> None:
        self._choices.pop(grammar, None)

    def answered(self, seconds: float = 0) -> Iterator[Outcome]:
        """Yields the outcomes that have come. It waits this long for the first."""
        grammars: dict[object, Grammar] = {}
        channels: list[Channel] = []
        for grammar in list(self._choices):
            try:
                channels.append(grammar.channel())
                grammars[channels[-1]] = grammar
            except Exception as error:
                yield self._failed(grammar, error)
        for ready in wait_for(channels, seconds) if channels else ():
            yield from self._received(grammars[ready])

    def awaited(self, seconds: float) -> Iterator[Outcome]:
        """Yields outcomes for up to this long, while a grammar that usually answers at once has yet to."""
        deadline = time.monotonic() + seconds
        while any(grammar.is_quick for grammar in self._choices):
            if (left := deadline - time.monotonic()) > 0:
                yield from self.answered(left)
            else:
                for grammar in self._choices:
                    grammar.is_quick = False

    def _received(self, grammar: Grammar) -> Iterator[Outcome]:
        try:
            indices = grammar.receive()
        except Exception as error:
            yield self._failed(grammar, error)
            return
        choices = [self._choices[grammar].pop(index) for index in indices]
        if not self._choices[grammar]:
            del self._choices[grammar]
        yield from ((choice, None) for choice in choices)

    def _failed(self, grammar: Grammar, error: Exception) -> Outcome:
        return next(iter(self._choices.pop(grammar).values())), error
