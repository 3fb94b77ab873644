"""The server's hold on the grammar workers: it starts their fork server, and connects requests to them."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakSet

from octavo.model.tokenizer import Tokenizer
from octavo.server.decoding.grammar.channel import Channel
from octavo.server.decoding.grammar.limits import Limits
from octavo.server.decoding.grammar.messages import CONNECT, EXPLAIN, KEY_BYTES, Allowed
from octavo.server.decoding.grammar.vocabulary import Vocabulary
from octavo.server.errors import RequestError

# Channels that stay open while their requests wait to start. Any others' grammars are sent again then.
_MOST_IDLE = 64
_MOST_REMEMBERED = 256  # grammars, in each list of what is known about them


class GrammarWorkers:
    """A model's worker processes, for any thread to use. None exists before the first grammar."""

    def __init__(self, tokenizer: Tokenizer, markers: Mapping[str, int], limits: Limits) -> None:
        """`markers` are control tokens that a grammar takes for the text that they spell."""
        self.limits = limits
        self._tokenizer = tokenizer
        self._markers = markers
        self._lock = threading.Lock()
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._is_closed = False
        self._idle_lock = threading.Lock()
        self._idle: WeakSet[Channel] = WeakSet()
        self.known_slow: deque[bytes] = deque(maxlen=_MOST_REMEMBERED)  # keys that needed a private worker
        self.never_local: deque[bytes] = deque(maxlen=_MOST_REMEMBERED)
        self._local_lock = threading.Lock()
        self._known_local: dict[bytes, Allowed] = {}  # by key, oldest first
        self._vocabulary: Vocabulary | None = None

    def vocabulary(self) -> Vocabulary:
        """Returns the vocabulary for grammars that run locally. The first call takes a while."""
        with self._local_lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self._tokenizer, self._markers)
            return self._vocabulary

    def remember_local(self, key: bytes, first: Allowed) -> None:
        """Notes that a grammar may run locally, so that its next request needs no worker at all."""
        self.vocabulary()  # now, and not on the engine's thread
        with self._local_lock:
            self._known_local[key] = first
            if len(self._known_local) > _MOST_REMEMBERED:
                del self._known_local[next(iter(self._known_local))]

    def forget_local(self, key: bytes) -> None:
        """Notes that a grammar has proved too slow to run locally."""
        with self._local_lock:
            self._known_local.pop(key, None)
            self.never_local.append(key)

    def recall_local(self, key: bytes) -> Allowed | None:
        return self._known_local.get(key)

    def connect(self, key: bytes) -> Channel:
        """Opens a channel to the worker with this key, which is made if there is none."""
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        with theirs, self._lock:
            if self._is_closed:
                raise RequestError("The model has been closed.", status=503)
            if self._fork_server is None or self._fork_server[0].poll() is not None:
                self._stop()
                self._fork_server = self._start()
            with suppress(ConnectionError):  # it has just died, and the channel will read as closed
                socket.send_fds(self._fork_server[1], [CONNECT + key], [theirs.fileno()])
        return channel

    def fatal_signal(self, process: int) -> int:
        """Returns the signal that ended a worker, or 0 if none is known to have."""
        with self._lock, suppress(ConnectionError):
            if self._fork_server is not None:
                _, control = self._fork_server
                control.sendall(EXPLAIN + process.to_bytes(KEY_BYTES))
                return int.from_bytes(control.recv(1))
        return 0

    def keep_idle(self, channel: Channel) -> bool:
        """Says whether the channel may stay open until its request starts."""
        with self._idle_lock:
            if len(self._idle) >= _MOST_IDLE:
                return False
            self._idle.add(channel)
            return True

    def end_idle(self, channel: Channel) -> None:
        with self._idle_lock:
            self._idle.discard(channel)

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


def busy_with_grammars() -> RequestError:
    message = "The server is busy with other large grammars. Try again shortly."
    return RequestError(message, None, "server_overloaded", 429)
