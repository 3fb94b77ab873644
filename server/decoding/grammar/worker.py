"""A process that runs grammars, and that dies when one takes too much time or memory.

Requests start in the shared worker, which is quick to reach and gives each only a little time. A request that
needs more moves to a private worker, as do the requests that were in the shared one if it dies.
"""

import os
import resource
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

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


class _Timer(NamedTuple):
    """Its signal ends the process, which needs neither the GIL nor llguidance's help."""

    kind: int
    seconds: float

    @contextmanager
    def running(self) -> Iterator[None]:
        signal.setitimer(self.kind, self.seconds)
        try:
            yield
        finally:
            signal.setitimer(self.kind, 0)


class _Session:
    """One request's grammar, and a parser for each of its choices."""

    def __init__(
        self, connection: socket.socket, vocabulary: Vocabulary, compiling: _Timer, advancing: _Timer
    ) -> None:
        self.channel = Channel(connection)
        self.excess_seconds = 0.0
        self._vocabulary = vocabulary
        self._compiling = compiling
        self._advancing = advancing
        self._parsers: dict[int, Parser] = {}
        self._has_refused = False

    @property
    def has_work(self) -> bool:
        """No work begins before the last answer is out, so a death never leaves half a message."""
        channel = self.channel
        return channel.is_open and bool(channel.inbox) and not channel.has_unsent and not self._has_refused

    def answer_one(self) -> None:
        message = self.channel.inbox.popleft()
        try:
            match message:
                case Definition():
                    self._compile(message)
                case Advance():
                    self._advance(message)
                case Forget():
                    self._parsers.pop(message.choice, None)
        except RequestError as error:
            self.channel.send(Refusal(error.fault, error.param))
            self._has_refused = True

    def _compile(self, definition: Definition) -> None:
        self.channel.send(Started())
        with self._compiling.running():
            self._parsers[START] = compile_grammar(definition, self._vocabulary)
            allowed = self._parsers[START].allowed()
        self.channel.send(Allowed(START, *allowed, 0))

    def _advance(self, message: Advance) -> None:
        began = time.process_time()
        for event in message.events:  # there are many if the request has moved here
            with self._advancing.running():
                if message.choice not in self._parsers:
                    self._parsers[message.choice] = self._parsers[START].copy()
                parser = self._parsers[message.choice]
                if isinstance(event, str):
                    parser.rule_out(event)
                else:
                    parser.consume(event)
        with self._advancing.running():
            allowed = self._parsers[message.choice].allowed()
        seconds = time.process_time() - began
        self.excess_seconds = max(0, self.excess_seconds + seconds - _FAIR_SECONDS)
        self.channel.send(Allowed(message.choice, *allowed, seconds))


def serve_shared(arrivals: socket.socket, vocabulary: Vocabulary, limits: Limits) -> None:
    """Answers a message of each request in turn. New requests' sockets come through `arrivals`."""
    _confine(limits)
    timer = _Timer(signal.ITIMER_PROF, _SHARED_SECONDS)
    sessions: dict[Channel, _Session] = {}
    while True:
        has_work = any(session.has_work for session in sessions.values())
        for ready in wait_for(sessions, 0 if has_work else None, arrivals):
            if isinstance(ready, Channel):
                ready.exchange()
                continue
            notice, descriptors, _, _ = socket.recv_fds(arrivals, 1, 1)
            if not notice:
                return
            for descriptor in descriptors:
                session = _Session(socket.socket(fileno=descriptor), vocabulary, timer, timer)
                sessions[session.channel] = session
        for channel, session in list(sessions.items()):
            if session.has_work:
                session.answer_one()
            if not channel.is_open or session.excess_seconds > _SHARED_SECONDS:
                sessions.pop(channel).channel.close()


def serve_private(connection: socket.socket, vocabulary: Vocabulary, limits: Limits) -> None:
    """Answers one request, until it ends. The engine's threads have the first claim on the cores."""
    _confine(limits)
    os.nice(_PRIVATE_NICENESS)
    compiling = _Timer(signal.ITIMER_REAL, limits.compile_seconds)
    session = _Session(connection, vocabulary, compiling, _Timer(signal.ITIMER_PROF, TOKEN_SECONDS))
    channel = session.channel
    while channel.is_open:
        if wait_for([channel], 0 if session.has_work else None):
            channel.exchange()
        if session.has_work:
            session.answer_one()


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
