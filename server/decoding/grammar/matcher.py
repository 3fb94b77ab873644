"""A request's grammar, and each of its replies' place in it, as the server sees them.

The engine tells a matcher of a token and goes on with other work until the worker's answer has come. The
server keeps what each matcher was told, so a grammar can move to another worker at any time.
"""

import logging
import signal

import numpy as np

from octavo.model.weights.types import Floats
from octavo.server.decoding.grammar.channel import Channel, wait_for
from octavo.server.decoding.grammar.limits import TOKEN_SECONDS
from octavo.server.decoding.grammar.local import LocalParsers, may_run_locally
from octavo.server.decoding.grammar.messages import (
    SHARED_KEY,
    START,
    Advance,
    Allowed,
    Definition,
    Forget,
    Refusal,
    Started,
    Validate,
)
from octavo.server.decoding.grammar.workers import GrammarWorkers, busy_with_grammars
from octavo.server.errors import RequestError

log = logging.getLogger("octavo")

_MOST_SHARED_CHARACTERS = 100_000  # of all a request's rules. More would take the shared worker too long.
# Workers that a request may lose in a row to others' grammars: shared ones, and then as many private ones.
_MOST_LOSSES = 4
_MOST_SINGLE_FALLBACKS = 3  # each costs a compile, so after these all the rules take theirs at once
_QUICK_SECONDS = 0.003  # a grammar whose last token took longer is not waited for
# For each byte of a mask, what to add to its eight logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_PENALTIES = np.where(_BITS, np.float32(0), np.float32(-np.inf))


class Matcher:
    """One reply's place in its grammar. While it is `waiting`, nothing else may be asked of it."""

    def __init__(self, grammar: "Grammar", choice: int, allowed: Allowed) -> None:
        self.events: list[int | str] = []
        self.finished_content: str | None = None  # once it is being validated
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

    def validate(self, content: str) -> None:
        """Has a finished reply validated, if its grammar `validates`. One that fails ends the request."""
        assert not self.waiting
        self.finished_content = content
        self.waiting = True
        self._grammar.send(self._choice)

    def close(self) -> None:
        self._grammar.forget(self._choice)

    def _tell(self, event: int | str) -> None:
        assert not self.waiting
        self.events.append(event)
        self.waiting = True
        self._grammar.send(self._choice)


class Grammar:
    """A request's grammar, and its link to a worker.

    Any one thread at a time may compile it. After that it belongs to the engine's thread.
    """

    def __init__(self, definition: Definition, workers: GrammarWorkers) -> None:
        self.definition = definition
        self.is_quick = True  # its worker has been answering at once
        self._workers = workers
        self._key = definition.digest()
        self._is_private = definition.characters > _MOST_SHARED_CHARACTERS
        self._first = workers.recall_local(self._key)
        self._is_local = self._first is not None
        self._local: LocalParsers | None = None  # made at the first token, so that waiting takes no memory
        self._matchers: dict[int, Matcher] = {}
        self._losses = 0  # of workers, since the last answer to a token
        self._fallbacks = 0  # times that the definition has been loosened
        # These four are about the present worker.
        self._channel: Channel | None = None
        self._told: set[int] = set()  # the choices that it knows of
        self._process: int | None = None
        self._is_being_served = False  # it has started on a message of this request, and not answered

    @property
    def compile_seconds(self) -> float:
        return self._workers.limits.compile_seconds

    @property
    def validates(self) -> bool:
        """Whether content that follows the grammar may still fail to match its schema."""
        content = self.definition.rules.get("content")
        return content is not None and content.schema is not None

    def compile(self) -> None:
        """Compiles the grammar, which can take seconds. Raises RequestError if it cannot be enforced."""
        while self._first is None:
            self._try_to_compile()

    def compile_if_quick(self) -> bool:
        """Compiles the grammar if the shared worker can, and says whether it did."""
        self._is_private |= self._key in self._workers.known_slow
        while self._first is None and not self._is_private:
            self._try_to_compile()
        return self._first is not None

    def start(self, choice: int) -> Matcher:
        self.compile()
        assert self._first is not None
        matcher = self._matchers[choice] = Matcher(self, choice, self._first)
        return matcher

    def send(self, choice: int) -> None:
        """Tells the worker of a waiting matcher's last event, or of all if the choice is new to it."""
        if self._is_local:
            self._advance_locally(choice)
            return
        if self._channel is None:
            self.channel()  # which sends every waiting matcher
            return
        matcher = self._matchers[choice]
        if matcher.finished_content is not None:
            self._channel.send(Validate(choice, matcher.finished_content))
            return
        events = matcher.events
        if choice in self._told:
            events = events[-1:]
        else:
            self._workers.end_idle(self._channel)
            self._told.add(choice)
        self._channel.send(Advance(choice, events))

    def forget(self, choice: int) -> None:
        del self._matchers[choice]
        if self._local is not None:
            self._local.forget(choice)
        if self._channel is not None and choice in self._told:
            self._told.remove(choice)
            self._channel.send(Forget(choice))

    def channel(self) -> Channel:
        """Returns the channel on which the waiting matchers' answers will come, and opens it if need be."""
        if self._channel is None:
            self._is_private |= self._key in self._workers.known_slow
            self._channel = self._workers.connect(self._key if self._is_private else SHARED_KEY)
            self._channel.send(self.definition)
            for choice, matcher in self._matchers.items():
                if matcher.waiting:
                    self.send(choice)
        return self._channel

    def receive(self) -> list[int]:
        """Takes the answers that have come, and lists their choices. Raises RequestError."""
        answered: list[int] = []
        channel = self.channel()
        channel.exchange()
        while channel.inbox:
            message = channel.inbox.popleft()
            self._is_being_served = isinstance(message, Started)
            match message:
                case Started():
                    self._process = message.process
                case Refusal():
                    if message.code or not self._loosen(message.param):
                        raise RequestError(message.fault, message.param, message.code, hint=message.hint)
                    return answered
                case Allowed() if message.choice == START:
                    self._first = message
                case Allowed() if matcher := self._matchers.get(message.choice):
                    matcher.allowed = message
                    matcher.waiting = False
                    self.is_quick = message.seconds <= _QUICK_SECONDS
                    self._losses = 0
                    answered.append(message.choice)
        if not channel.is_open:
            self._lose_worker()
        return answered

    def release(self) -> None:
        """Lets go of the worker. If the request goes on, it gets another."""
        if self._channel is not None:
            self._workers.end_idle(self._channel)
            self._channel.close()
        if self._local is not None:  # replaying its replies would hold up the engine
            self._is_local = False
        self._local = None
        self._channel = None
        self._told.clear()
        self._process = None
        self._is_being_served = False

    def _loosen(self, param: str | None) -> bool:
        """Goes on with the fallback of a rule that llguidance has failed on. Says whether it has one."""
        if self.definition.loosened(param) is None:
            return False
        self._fallbacks += 1
        looser = self.definition.loosened(param if self._fallbacks <= _MOST_SINGLE_FALLBACKS else None)
        assert looser is not None
        self.release()
        self.definition = looser
        self._key = looser.digest()
        return True

    def _advance_locally(self, choice: int) -> None:
        if self._local is None:
            self._local = LocalParsers(self.definition, self._workers.vocabulary())
        matcher = self._matchers[choice]
        matcher.allowed = self._local.advance(choice, matcher.events[-1])
        matcher.waiting = False
        if self._local.debt.is_too_high:
            self._workers.forget_local(self._key)
            self._is_local = False
            self._local = None

    def _try_to_compile(self) -> None:
        """Asks one worker, and leaves `_first` unset if that one is lost."""
        channel = self.channel()
        try:
            while self._first is None and channel.is_open:
                wait_for([channel], None)
                self.receive()
            is_known_slow = self._is_private or self._key in self._workers.never_local
            if (
                self._first is not None
                and not is_known_slow
                and may_run_locally(self.definition, self._first)
            ):
                self._workers.remember_local(self._key, self._first)
                self._is_local = True
        finally:
            if self._first is None or self._is_local or not self._workers.keep_idle(channel):
                self.release()

    def _lose_worker(self) -> None:
        """Decides which worker comes next, or raises RequestError if the request cannot go on."""
        process = self._process
        is_cause = self._is_being_served
        self.release()
        self.is_quick = False
        self._losses += 1
        if not self._is_private:
            if is_cause:
                self._workers.known_slow.append(self._key)
            self._is_private = is_cause or self._losses >= _MOST_LOSSES
            return
        fatal_signal = self._workers.fatal_signal(process) if process else 0
        if fatal_signal == signal.SIGKILL:  # for the memory of all the workers, or of the machine
            raise busy_with_grammars()
        if fatal_signal and is_cause:
            if self._loosen(None):
                return
            raise self._past_a_limit(fatal_signal)
        if self._losses >= 2 * _MOST_LOSSES:
            log.error("A grammar's worker could not start, or ended unexpectedly")
            raise RequestError("The process that runs this request's grammar has failed.", status=500)

    def _past_a_limit(self, fatal_signal: int) -> RequestError:
        limits = self._workers.limits
        params = [rule.param for rule in self.definition.rules.values()]
        param = params[0] if len(params) == 1 else "tools"
        if fatal_signal == signal.SIGVTALRM:
            fault = f"The grammar took over {limits.compile_seconds} s to compile."
            return RequestError(fault, param, hint="Simplify it, or raise --max-grammar-seconds.")
        if fatal_signal == signal.SIGPROF:
            is_validating = any(each.finished_content is not None for each in self._matchers.values())
            work = "to validate the reply" if is_validating else "for one token"
            fault = f"The grammar took over {TOKEN_SECONDS} s {work}."
            return RequestError(fault, param, hint="Simplify it.")
        fault = f"The grammar needs more than {limits.megabytes:,} MB of memory, or nests too deeply."
        return RequestError(fault, param, hint="Simplify it, or raise --max-grammar-mb.")
