"""The process that forks grammar workers. It holds the vocabulary, so a new worker takes a millisecond.

The server cannot fork them itself, since it has threads. This process reads the tokenizer from its standard
input, takes commands through the descriptor that its argument names, and ends when that closes.
"""

import os
import pickle
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import NamedTuple

import psutil

from octavo.server.decoding.grammar.channel import wait_for
from octavo.server.decoding.grammar.limits import Limits
from octavo.server.decoding.grammar.messages import CONNECT, KEY_BYTES, SHARED_KEY
from octavo.server.decoding.grammar.vocabulary import Vocabulary
from octavo.server.decoding.grammar.worker import serve_private, serve_shared

_TOTAL_MEMORY_FACTOR = 2.5  # all the workers together may grow by this many times what one may
_LEAST_WORKER_BYTES = 4 << 20  # the pages that any worker copies, which its resident size does not show
_WATCH_SECONDS = 0.05
_MOST_REMEMBERED_DEATHS = 4096


class _Worker(NamedTuple):
    key: bytes
    arrivals: socket.socket  # takes requests' sockets to it


class _ForkServer:
    def __init__(self, control: socket.socket, vocabulary: Vocabulary, limits: Limits) -> None:
        self._control = control
        self._vocabulary = vocabulary
        self._limits = limits
        self._workers: dict[int, _Worker] = {}  # by process id
        self._fatal_signals: dict[int, int] = {}  # likewise, oldest first

    def run(self) -> None:
        while True:
            has_private = any(worker.key != SHARED_KEY for worker in self._workers.values())
            has_command = wait_for([], _WATCH_SECONDS if has_private else None, self._control)
            for process in list(self._workers):
                self._reap(process, os.WNOHANG)
            if has_private:
                self._limit_total_memory()
            if has_command and not self._run_command():
                return

    def _run_command(self) -> bool:
        """Carries out one command. False means that the server has gone."""
        command, descriptors, _, _ = socket.recv_fds(self._control, 1 + KEY_BYTES, 1)
        if not command:
            return False
        if command.startswith(CONNECT):
            for descriptor in descriptors:
                # If no process can be made now, the request finds its socket closed.
                with socket.socket(fileno=descriptor) as connection, suppress(OSError):
                    self._hand_over(connection, command[1:])
        else:
            process = int.from_bytes(command[1:])
            if process in self._workers:  # its sockets have closed, so it is all but gone
                self._reap(process, 0)
            self._control.sendall(bytes([self._fatal_signals.get(process, 0)]))
        return True

    def _hand_over(self, connection: socket.socket, key: bytes) -> None:
        for worker in self._workers.values():
            if worker.key == key:
                with suppress(ConnectionError):  # it is ending
                    socket.send_fds(worker.arrivals, [CONNECT], [connection.fileno()])
                    return
        ours, theirs = socket.socketpair()
        ours.setblocking(False)  # a busy worker must not hold up this process
        with theirs:
            socket.send_fds(ours, [CONNECT], [connection.fileno()])
            self._workers[self._fork(key, theirs, unused=[ours, connection])] = _Worker(key, ours)

    def _fork(self, key: bytes, arrivals: socket.socket, unused: list[socket.socket]) -> int:
        if process := os.fork():
            return process
        try:
            # A socket reads as closed only when no process holds it.
            for inherited in (self._control, *unused, *(each.arrivals for each in self._workers.values())):
                inherited.close()
            serve = serve_shared if key == SHARED_KEY else serve_private
            serve(arrivals, self._vocabulary, self._limits)
        except MemoryError:
            os.abort()  # as llguidance does
        finally:
            os._exit(0)

    def _reap(self, process: int, options: int) -> None:
        ended, status = os.waitpid(process, options)
        if ended:
            self._workers.pop(process).arrivals.close()
            self._fatal_signals[process] = os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0
            if len(self._fatal_signals) > _MOST_REMEMBERED_DEATHS:
                del self._fatal_signals[next(iter(self._fatal_signals))]

    def _limit_total_memory(self) -> None:
        """Kills the largest private worker if all the workers together have grown too much."""
        inherited = psutil.Process().memory_info().rss
        growth = {}
        for process in self._workers:
            with suppress(psutil.Error):
                resident = psutil.Process(process).memory_info().rss
                growth[process] = max(_LEAST_WORKER_BYTES, resident - inherited)
        private = [process for process in growth if self._workers[process].key != SHARED_KEY]
        if private and sum(growth.values()) > _TOTAL_MEMORY_FACTOR * self._limits.megabytes * 10**6:
            largest = max(private, key=growth.__getitem__)
            os.kill(largest, signal.SIGKILL)
            self._reap(largest, 0)


def main() -> None:
    # A service manager signals every process, and the server needs its workers while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The program that started this may ignore or block the signals that it relies on.
    for number in (signal.SIGVTALRM, signal.SIGPROF, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    tokenizer, markers, limits = pickle.load(sys.stdin.buffer)
    control = socket.socket(fileno=int(sys.argv[1]))
    try:
        _ForkServer(control, Vocabulary(tokenizer, markers), limits).run()
    except Exception:
        traceback.print_exc()
    os.killpg(0, signal.SIGKILL)  # this process and its workers


if __name__ == "__main__":
    main()
