"""A request's grammar, and each of its replies' place in it, as the server sees them.

The engine tells a matcher of a token and goes on with other work until the worker's answer has come. The
server keeps what each matcher was told, so a grammar can move to another worker at any time.
"""

import logging
import signal

import numpy as np

from octavo.model.quant import Floats
from octavo.server.decoding.grammar.channel import Channel, wait_for
from octavo.server.decoding.grammar.messages import (
    START,
    TOKEN_SECONDS,
    Advance,
    Allowed,
    Definition,
    Forget,
    Killed,
    Refusal,
    Started,
)
from octavo.server.decoding.grammar.workers import GrammarWorkers
from octavo.server.errors import RequestError

log = logging.getLogger("octavo")

_MOST_SHARED_CHARACTERS = 100_000  # of all a request's rules. More would take the shared worker too long.
_SHARED_TRIES = 4  # when other requests' grammars keep killing the shared worker
_PROMPT_SECONDS = 0.003  # a grammar whose last token took longer is not waited for
# For each byte of a mask, what to add to its eight logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_PENALTIES = np.where(_BITS, np.float32(0), np.float32(-np.inf))


class Matcher:
    """One reply's place in its grammar. While it is `waiting`, nothing else may be asked of it."""

    def __init__(self, grammar: "Grammar", choice: int, allowed: Allowed) -> None:
        self.events: list[int | str] = []
        self.allowed = allowed
        self.waiting = False
        self._grammar = grammar
        self._choice = choice

    @property
    def complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return self.allowed.complete

    def mask(self, logits: Floats) -> None:
        """Sets the logits of the tokens that may not come next to minus infinity."""
        bits = np.frombuffer(self.allowed.mask, np.uint8)
        logits += _PENALTIES.take(bits, axis=0).reshape(-1)[: len(logits)]

    def advance(self, token: int) -> None:
        self._tell(token)

    def rule_out(self, alternative: str) -> None:
        if alternative in self._grammar.definition.alternatives:
            self._tell(alternative)

    def close(self) -> None:
        self._grammar.forget(self._choice)

    def _tell(self, event: int | str) -> None:
        assert not self.waiting
        self.events.append(event)
        self.waiting = True
        self._grammar.send(Advance(self._choice, [event]))


class Grammar:
    """Any one thread may `compile` it. After that it belongs to the engine's."""

    def __init__(self, definition: Definition, workers: GrammarWorkers) -> None:
        self.definition = definition
        self.is_prompt = True  # its worker has been answering at once
        self._workers = workers
        self._is_private = sum(r.characters for r in definition.rules.values()) > _MOST_SHARED_CHARACTERS
        self._channel: Channel | None = None
        self._first: Allowed | None = None
        self._matchers: dict[int, Matcher] = {}
        self._told: set[int] = set()  # the choices that the present worker knows of

    def compile(self) -> None:
        """Raises RequestError if the grammar cannot be enforced. It can take seconds, the first time."""
        for _ in range(_SHARED_TRIES):
            if self._first is None and not self._is_private:
                self._try_to_compile()
        if self._first is None:
            self._is_private = True
            with self._workers.turn_to_compile():
                self._try_to_compile()

    def start(self, choice: int) -> Matcher:
        self.compile()
        assert self._first is not None
        matcher = self._matchers[choice] = Matcher(self, choice, self._first)
        return matcher

    def send(self, message: Advance) -> None:
        if self._channel is None:
            self._connect()
        assert self._channel is not None
        if message.choice not in self._told:
            self._workers.end_idle(self._channel, private=self._is_private)
            self._told.add(message.choice)
            message = Advance(message.choice, self._matchers[message.choice].events)
        self._channel.send(message)

    def forget(self, choice: int) -> None:
        del self._matchers[choice]
        if self._channel is not None and choice in self._told:
            self._told.remove(choice)
            self._channel.send(Forget(choice))

    def channel(self) -> Channel:
        """The channel on which the waiting matchers' answers will come."""
        if self._channel is None:
            self._connect()
            for choice, matcher in self._matchers.items():
                if matcher.waiting:
                    self.send(Advance(choice, []))
        assert self._channel is not None
        return self._channel

    def receive(self) -> list[int]:
        """Takes the answers that have come, and lists their choices. Raises RequestError."""
        answered = []
        channel = self.channel()
        channel.exchange()
        while channel.inbox:
            message = channel.inbox.popleft()
            self._raise_if_last(message)
            if isinstance(message, Allowed) and (matcher := self._matchers.get(message.choice)):
                matcher.allowed = message
                matcher.waiting = False
                self.is_prompt = message.seconds <= _PROMPT_SECONDS
                answered.append(message.choice)
        if not channel.is_open:
            self._move_to_private_worker()
        return answered

    def release(self) -> None:
        """Lets go of the worker. If the request goes on, it gets another."""
        if self._channel is not None:
            self._channel.close()
        self._channel = None
        self._told.clear()

    def _connect(self) -> None:
        self._channel = self._workers.connect(private=self._is_private)
        self._channel.send(self.definition)

    def _try_to_compile(self) -> None:
        """Leaves `_first` unset if the shared worker died, and `_is_private` set if this was the cause."""
        channel = self.channel()
        has_started = False
        try:
            while self._first is None and channel.is_open:
                wait_for([channel], None)
                channel.exchange()
                while channel.inbox:
                    message = channel.inbox.popleft()
                    self._raise_if_last(message)
                    has_started |= isinstance(message, Started)
                    if isinstance(message, Allowed) and message.choice == START:
                        self._first = message
            if self._first is None and (has_started or self._is_private):
                self._move_to_private_worker()
        finally:
            if self._first is None or not self._workers.keep_idle(channel, private=self._is_private):
                self.release()

    def _move_to_private_worker(self) -> None:
        if self._is_private:
            log.error("A grammar's worker could not start, or ended unexpectedly")
            raise RequestError("The process that runs this request's grammar has failed.", status=500)
        self.release()
        self._is_private = True
        self.is_prompt = False

    def _raise_if_last(self, message: object) -> None:
        if isinstance(message, Refusal):
            raise RequestError(message.fault, message.param)
        if not isinstance(message, Killed):
            return
        limits = self._workers.limits
        params = [rule.param for rule in self.definition.rules.values()]
        param = params[0] if len(params) == 1 else "tools"
        if message.signal == signal.SIGALRM:
            fault = f"The grammar took over {limits.compile_seconds} s to compile."
            raise RequestError(fault, param, hint="Simplify it, or raise --max-grammar-seconds.")
        if message.signal == signal.SIGPROF:
            fault = f"The grammar took over {TOKEN_SECONDS} s for one token."
            raise RequestError(fault, param, hint="Simplify it.")
        fault = f"The grammar needs more than {limits.megabytes:,} MB of memory, or nests too deeply."
        raise RequestError(fault, param, hint="Simplify it, or raise --max-grammar-mb.")
