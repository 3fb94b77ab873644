"""A process that runs grammars, and that dies when one takes too much time or memory.

Requests start in the shared worker, which is quick to reach and gives each only a little time. A request that
needs more moves to the private worker of its grammar, which serves all the requests that have that grammar.
"""

import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from weakref import WeakValueDictionary

import psutil

from octavo.server.decoding.grammar.channel import Channel, wait_for
from octavo.server.decoding.grammar.limits import SHARED_SECONDS, TOKEN_SECONDS, Limits, TimeDebt
from octavo.server.decoding.grammar.messages import (
    START,
    Advance,
    Allowed,
    Definition,
    Forget,
    Refusal,
    Rule,
    Started,
    Validate,
)
from octavo.server.decoding.grammar.parser import Parser, compile_grammar
from octavo.server.decoding.grammar.vocabulary import Vocabulary
from octavo.server.errors import RequestError

_SECONDS_PER_TOKEN = 0.003  # that a request may take of the shared worker, on average
_PRIVATE_NICENESS = 5
_STACK_BYTES = 128 << 20  # llguidance recurses as deep as a grammar is nested


@contextmanager
def _cpu_limit(timer: int, seconds: float) -> Iterator[None]:
    """Sets a timer whose signal ends the process, which needs neither the GIL nor llguidance's help."""
    signal.setitimer(timer, seconds)
    try:
        yield
    finally:
        signal.setitimer(timer, 0)


class _Session:
    """One request's grammar, and a parser for each of its choices."""

    def __init__(
        self,
        connection: socket.socket,
        compile_: Callable[[Definition], Parser],
        token_limit: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.channel = Channel(connection)
        self.debt = TimeDebt(_SECONDS_PER_TOKEN, SHARED_SECONDS)
        self._compile = compile_
        self._token_limit = token_limit
        self._parsers: dict[int, Parser] = {}
        self._content: Rule | None = None
        self._has_refused = False

    @property
    def has_work(self) -> bool:
        """Says whether a message waits. No work begins before the last answer is out."""
        channel = self.channel
        return channel.is_open and bool(channel.inbox) and not channel.has_unsent and not self._has_refused

    @property
    def is_new(self) -> bool:
        """Says whether its grammar has yet to be compiled."""
        return not self._parsers

    @property
    def has_advanced(self) -> bool:
        return len(self._parsers) > 1

    @property
    def grammar_size(self) -> int:
        """The characters of the grammar that a new session has just been sent."""
        definition = self.channel.inbox[0]
        assert isinstance(definition, Definition)
        return definition.characters

    def prepare(self) -> None:
        """Does the work for the next message that no limit should count, as it is done only once."""
        if isinstance(self.channel.inbox[0], Validate):
            import_module("octavo.server.json_schema.validation")

    def answer_one(self) -> None:
        message = self.channel.inbox.popleft()
        if isinstance(message, Forget):
            self._parsers.pop(message.choice, None)
            return
        self.channel.send(Started(os.getpid()))
        try:
            match message:
                case Definition():
                    self._start(message)
                case Advance():
                    self._advance(message)
                case Validate():
                    self._validate(message)
        except RequestError as error:
            self.channel.send(Refusal(error.fault, error.param, error.code, error.hint))
            self._has_refused = True

    def _start(self, definition: Definition) -> None:
        self._content = definition.rules.get("content")
        self._parsers[START] = self._compile(definition)
        with self._token_limit():
            allowed = self._parsers[START].allowed()
        self.channel.send(Allowed(START, *allowed, self._parsers[START].compile_seconds))

    def _advance(self, message: Advance) -> None:
        began = time.thread_time()  # the process's clock turns coarse while a timer is set
        for event in message.events:  # there are many if the request has moved here
            with self._token_limit():
                if message.choice not in self._parsers:
                    self._parsers[message.choice] = self._parsers[START].copy()
                self._parsers[message.choice].take(event)
        with self._token_limit():
            allowed = self._parsers[message.choice].allowed()
        seconds = time.thread_time() - began
        self.debt.add(seconds)
        self.channel.send(Allowed(message.choice, *allowed, seconds))

    def _validate(self, message: Validate) -> None:
        from octavo.server.json_schema.validation import find_mismatch  # few requests need jsonschema

        rule = self._content
        assert rule is not None and rule.schema is not None
        began = time.thread_time()
        with self._token_limit():
            mismatch = find_mismatch(rule.schema, message.content)
        if mismatch:
            fault = f"The model's reply does not match {rule.param}: {mismatch}."
            hint = (
                "A grammar cannot enforce that. Try again, ask for it in the prompt, or simplify the schema."
            )
            raise RequestError(fault, rule.param, "json_validate_failed", hint=hint)
        seconds = time.thread_time() - began
        self.debt.add(seconds)
        self.channel.send(Allowed(message.choice, True, b"", [], seconds))


def serve_shared(arrivals: socket.socket, vocabulary: Vocabulary, limits: Limits) -> None:
    """Answers requests with any grammar, and sends away those that take more than their share."""
    _confine(limits)
    compile_ = _compiler(vocabulary, nullcontext)
    for session in _turns(arrivals, lambda connection: _Session(connection, compile_, nullcontext)):
        session.prepare()
        with _cpu_limit(signal.ITIMER_PROF, SHARED_SECONDS):
            session.answer_one()
        if session.debt.is_too_high:
            session.channel.send(Started(os.getpid()))  # so that the request knows itself to be the cause
            session.channel.close()


def serve_private(arrivals: socket.socket, vocabulary: Vocabulary, limits: Limits) -> None:
    """Answers the requests that have one grammar, until none is left. The engine comes first on the cores."""
    _confine(limits)
    os.nice(_PRIVATE_NICENESS)
    compile_ = _compiler(vocabulary, partial(_cpu_limit, signal.ITIMER_VIRTUAL, limits.compile_seconds))
    token_limit = partial(_cpu_limit, signal.ITIMER_PROF, TOKEN_SECONDS)
    open_session = partial(_Session, compile_=compile_, token_limit=token_limit)
    for session in _turns(arrivals, open_session, ends_when_idle=True):
        session.prepare()
        session.answer_one()


def _compiler(
    vocabulary: Vocabulary, limit: Callable[[], AbstractContextManager[None]]
) -> Callable[[Definition], Parser]:
    """Returns a function that compiles a grammar, unless an open request has the same one."""
    in_use: WeakValueDictionary[bytes, Parser] = WeakValueDictionary()

    def compile_(definition: Definition) -> Parser:
        key = definition.digest()
        if (parser := in_use.get(key)) is None:
            with limit():
                parser = in_use[key] = compile_grammar(definition, vocabulary)
        return parser

    return compile_


def _turns(
    arrivals: socket.socket,
    open_session: Callable[[socket.socket], _Session],
    *,
    ends_when_idle: bool = False,
) -> Iterator[_Session]:
    """Yields each session that has work, in turn. New requests' sockets come through `arrivals`.

    Compiling takes far longer than a token does. So the smallest grammar goes first, and compiling gets at
    most half of the time while any request is being answered.
    """
    sessions: dict[Channel, _Session] = {}
    next_compile_at = 0.0
    patience: float | None = 0
    while True:
        for ready in wait_for(sessions, patience, arrivals):
            if isinstance(ready, Channel):
                ready.exchange()
                continue
            notice, descriptors, _, _ = socket.recv_fds(arrivals, 1, 1)
            if not notice:
                return
            for descriptor in descriptors:
                session = open_session(socket.socket(fileno=descriptor))
                sessions[session.channel] = session
        if ends_when_idle and not sessions:
            return
        yield from [each for each in sessions.values() if each.has_work and not each.is_new]
        began = time.monotonic()
        if began >= next_compile_at and (new := [s for s in sessions.values() if s.has_work and s.is_new]):
            yield min(new, key=lambda session: session.grammar_size)
            if any(session.has_advanced for session in sessions.values()):
                next_compile_at = 2 * time.monotonic() - began
        for channel in [channel for channel in sessions if not channel.is_open]:
            sessions.pop(channel).channel.close()
        pause = max(0, next_compile_at - time.monotonic())
        waits = [pause if s.is_new else 0 for s in sessions.values() if s.has_work]
        patience = 0 if ends_when_idle and not sessions else min(waits, default=None)


def _confine(limits: Limits) -> None:
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + limits.megabytes * 10**6)
    with suppress(OSError):  # Linux then ends a worker, and not the server, if the machine runs out
        Path("/proc/self/oom_score_adj").write_text("1000")
    # A worker's last words may quote the request, which is never logged. The request gets the cause.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    with suppress(ValueError, OSError):  # macOS refuses some
        resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))
