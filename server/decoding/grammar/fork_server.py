"""The process that forks grammar workers. It holds the vocabulary, so a new worker takes a millisecond.

The server cannot fork them itself, since it has threads. This process reads the tokenizer from its standard
input, takes requests' sockets through the descriptor that its argument names, and ends when that closes.
"""

import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from octavo.server.decoding.grammar.channel import Channel
from octavo.server.decoding.grammar.messages import SHARED, Killed, Limits
from octavo.server.decoding.grammar.vocabulary import Vocabulary
from octavo.server.decoding.grammar.worker import serve_private, serve_shared


class _ForkServer:
    def __init__(self, control: socket.socket, vocabulary: Vocabulary, limits: Limits) -> None:
        self._control = control
        self._vocabulary = vocabulary
        self._limits = limits
        self._to_shared = socket.socket(socket.AF_UNIX)  # not connected until there is a shared worker
        self._private: dict[int, socket.socket] = {}  # by process id, so that a death can be reported

    def run(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: self._reap())
        while True:
            kind, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
            if not kind:
                return
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # until a new worker is on the list
            for descriptor in descriptors:
                connection = socket.socket(fileno=descriptor)
                try:
                    self._share(connection) if kind == SHARED else self._isolate(connection)
                except OSError:  # no process can be made now. The request finds its socket closed.
                    connection.close()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def _share(self, connection: socket.socket) -> None:
        try:
            socket.send_fds(self._to_shared, [SHARED], [connection.fileno()])
        except OSError:
            self._to_shared.close()
            self._to_shared, arrivals = socket.socketpair()
            with arrivals:
                self._fork(partial(serve_shared, arrivals), connection)
            socket.send_fds(self._to_shared, [SHARED], [connection.fileno()])
        connection.close()

    def _isolate(self, connection: socket.socket) -> None:
        self._private[self._fork(partial(serve_private, connection))] = connection

    def _fork(self, serve: Callable[[Vocabulary, Limits], None], *unused: socket.socket) -> int:
        if process := os.fork():
            return process
        try:
            # A socket reads as closed only when no process holds it.
            for inherited in (self._control, self._to_shared, *self._private.values(), *unused):
                inherited.close()
            serve(self._vocabulary, self._limits)
        except MemoryError:
            os.abort()  # as llguidance does
        finally:
            os._exit(0)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                process, status = ended
                if process in self._private:
                    channel = Channel(self._private.pop(process))
                    if os.WIFSIGNALED(status):
                        channel.send(Killed(os.WTERMSIG(status)))
                    channel.close()


def main() -> None:
    # A service manager signals every process, and the server needs its workers while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for timer in (signal.SIGALRM, signal.SIGPROF):  # the program that started this may ignore or block them
        signal.signal(timer, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    tokenizer, markers, limits = pickle.load(sys.stdin.buffer)
    _ForkServer(socket.socket(fileno=int(sys.argv[1])), Vocabulary(tokenizer, markers), limits).run()
    os.killpg(0, signal.SIGKILL)  # this process and its workers


if __name__ == "__main__":
    main()
