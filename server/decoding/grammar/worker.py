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
from pathlib import Path

import psutil

from octavo.server.decoding.grammar.channel import Channel, wait_for
from octavo.server.decoding.grammar.messages import (
    START,
    TOKEN_SECONDS,
    Advance,
    Allowed,
    Definition,
    Forget,
    Limits,
    Refusal,
    Started,
)
from octavo.server.decoding.grammar.parser import Parser, compile_grammar
from octavo.server.decoding.grammar.vocabulary import Vocabulary
from octavo.server.errors import RequestError

_SHARED_SECONDS = 0.25  # of CPU time for one message, after which the shared worker dies
# A request may use this much for each message. It is sent away when it is over by `_SHARED_SECONDS` in all.
_FAIR_SECONDS = 0.003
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
        self.excess_seconds = 0.0
        self._compile = compile_
        self._token_limit = token_limit
        self._parsers: dict[int, Parser] = {}
        self._has_refused = False

    @property
    def has_work(self) -> bool:
        """Says whether a message waits. No work begins before the last answer is out."""
        channel = self.channel
        return channel.is_open and bool(channel.inbox) and not channel.has_unsent and not self._has_refused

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
        except RequestError as error:
            self.channel.send(Refusal(error.fault, error.param))
            self._has_refused = True

    def _start(self, definition: Definition) -> None:
        self._parsers[START] = self._compile(definition)
        with self._token_limit():
            allowed = self._parsers[START].allowed()
        self.channel.send(Allowed(START, *allowed, 0))

    def _advance(self, message: Advance) -> None:
        began = time.process_time()
        for event in message.events:  # there are many if the request has moved here
            with self._token_limit():
                if message.choice not in self._parsers:
                    self._parsers[message.choice] = self._parsers[START].copy()
                parser = self._parsers[message.choice]
                if isinstance(event, str):
                    parser.rule_out(event)
                else:
                    parser.consume(event)
        with self._token_limit():
            allowed = self._parsers[message.choice].allowed()
        seconds = time.process_time() - began
        self.excess_seconds = max(0, self.excess_seconds + seconds - _FAIR_SECONDS)
        self.channel.send(Allowed(message.choice, *allowed, seconds))


def serve_shared(arrivals: socket.socket, vocabulary: Vocabulary, limits: Limits) -> None:
    """Answers requests with any grammar, and sends away those that take more than their share."""
    _confine(limits)
    compile_ = partial(compile_grammar, vocabulary=vocabulary)
    for session in _turns(arrivals, lambda connection: _Session(connection, compile_, nullcontext)):
        with _cpu_limit(signal.ITIMER_PROF, _SHARED_SECONDS):
            session.answer_one()
        if session.excess_seconds > _SHARED_SECONDS:
            session.channel.send(Started(os.getpid()))  # so that the request knows itself to be the cause
            session.channel.close()


def serve_private(arrivals: socket.socket, vocabulary: Vocabulary, limits: Limits) -> None:
    """Answers the requests that have one grammar, until none is left. The engine comes first on the cores."""
    _confine(limits)
    os.nice(_PRIVATE_NICENESS)
    compiled: Parser | None = None

    def compile_once(definition: Definition) -> Parser:
        nonlocal compiled
        if compiled is None:
            with _cpu_limit(signal.ITIMER_VIRTUAL, limits.compile_seconds):
                compiled = compile_grammar(definition, vocabulary)
        return compiled

    token_limit = partial(_cpu_limit, signal.ITIMER_PROF, TOKEN_SECONDS)
    open_session = partial(_Session, compile_=compile_once, token_limit=token_limit)
    for session in _turns(arrivals, open_session, ends_when_idle=True):
        session.answer_one()


def _turns(
    arrivals: socket.socket,
    open_session: Callable[[socket.socket], _Session],
    *,
    ends_when_idle: bool = False,
) -> Iterator[_Session]:
    """Yields each session that has work, in turn. New requests' sockets come through `arrivals`."""
    sessions: dict[Channel, _Session] = {}
    while True:
        is_ending = ends_when_idle and not sessions
        has_work = any(session.has_work for session in sessions.values())
        for ready in wait_for(sessions, 0 if has_work or is_ending else None, arrivals):
            if isinstance(ready, Channel):
                ready.exchange()
                continue
            notice, descriptors, _, _ = socket.recv_fds(arrivals, 1, 1)
            if not notice:
                return
            for descriptor in descriptors:
                session = open_session(socket.socket(fileno=descriptor))
                sessions[session.channel] = session
        if is_ending and not sessions:
            return
        for channel, session in list(sessions.items()):
            if session.has_work:
                yield session
            if not channel.is_open:
                sessions.pop(channel).channel.close()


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
