"""The server's hold on the grammar workers: it starts them, and rations the private ones."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from weakref import WeakSet

from octavo.model.tokenizer import Tokenizer
from octavo.server.decoding.grammar.channel import Channel
from octavo.server.decoding.grammar.messages import PRIVATE, SHARED, Limits
from octavo.server.errors import RequestError

_MOST_COMPILING = 2  # in private workers at once
MOST_WAITING_TO_COMPILE = 16
# Grammars that stay compiled while their requests wait to start. Any others are compiled again then.
_MOST_IDLE_SHARED, _MOST_IDLE_PRIVATE = 64, 2


class GrammarWorkers:
    """Safe to use from several threads. No process exists before the first grammar."""

    def __init__(self, tokenizer: Tokenizer, markers: Mapping[str, int], limits: Limits) -> None:
        """`markers` are control tokens that a grammar takes for the text that they spell."""
        self.limits = limits
        self._tokenizer = tokenizer
        self._markers = markers
        self._lock = threading.Lock()
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._is_closed = False
        self._compiling = threading.Semaphore(_MOST_COMPILING)
        self._compiling_or_waiting = threading.Semaphore(_MOST_COMPILING + MOST_WAITING_TO_COMPILE)
        self._idle_lock = threading.Lock()
        self._idle: dict[bool, WeakSet[Channel]] = {False: WeakSet(), True: WeakSet()}  # by whether private

    def connect(self, *, private: bool) -> Channel:
        """Opens a channel to the shared worker, or to a new private one."""
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        with theirs, self._lock:
            if self._is_closed:
                raise RequestError("The model has been closed.", status=503)
            if self._fork_server is None or self._fork_server[0].poll() is not None:
                self._stop()
                self._fork_server = self._start()
            with suppress(ConnectionError):  # it has just died, and the channel will read as closed
                socket.send_fds(self._fork_server[1], [PRIVATE if private else SHARED], [theirs.fileno()])
        return channel

    @contextmanager
    def turn_to_compile(self) -> Iterator[None]:
        """Waits until a new request may have a private worker, or refuses it with a 429."""
        if not self._compiling_or_waiting.acquire(blocking=False):
            raise _busy()
        try:
            if not self._compiling.acquire(timeout=self.limits.compile_seconds):
                raise _busy()
            try:
                yield
            finally:
                self._compiling.release()
        finally:
            self._compiling_or_waiting.release()

    def keep_idle(self, channel: Channel, *, private: bool) -> bool:
        """Says whether the channel may stay open until its request starts."""
        with self._idle_lock:
            if len(self._idle[private]) >= (_MOST_IDLE_PRIVATE if private else _MOST_IDLE_SHARED):
                return False
            self._idle[private].add(channel)
            return True

    def end_idle(self, channel: Channel, *, private: bool) -> None:
        with self._idle_lock:
            self._idle[private].discard(channel)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        control, theirs = socket.socketpair()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),  # so that it finds this very Octavo
            "TOKENIZERS_PARALLELISM": "false",  # a pool of threads would not survive a fork
        }
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.fork_server", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # out of the reach of Ctrl-C, and a group that can be ended as one
            )
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:
            pickle.dump((self._tokenizer, self._markers, self.limits), process.stdin)
        return process, control

    def _stop(self) -> None:
        if self._fork_server is not None:
            process, control = self._fork_server
            self._fork_server = None
            with suppress(OSError), control:
                control.shutdown(socket.SHUT_RDWR)  # closing is not enough if this process has been forked
            process.wait()


def _busy() -> RequestError:
    message = "The server is busy with other large grammars. Try again shortly."
    return RequestError(message, None, "server_overloaded", 429)
