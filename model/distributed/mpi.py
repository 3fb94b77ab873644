"""The processes that share one model, over MPI: their messages, and whether they are all still there."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from octavo.model.backends.link import ROWS_TAG, MpiSlot
from octavo.model.errors import BackendLost
from octavo.model.weights.types import Floats

T = TypeVar("T")

_VALUE_TAG = ROWS_TAG + 1
_HEARTBEAT_TAG = ROWS_TAG + 2
# What a heartbeat says.
_ALIVE = b"a"
_LEAVING = b"l"
_FAILED = b"f"
_HEARTBEAT_SECONDS = 0.25
# MPI has no wait that sleeps, so a rank polls. Each pair is the seconds waited, and the sleep from then on.
_BACKOFF = ((2.0, 0.01), (0.05, 0.0005))


class Ranks:
    """This process's `Link` to the other ranks, with heartbeats that notice when one is lost.

    `on_loss(message)` is called once, on a thread of its own, and should end the process.
    """

    def __init__(self, silence_seconds: float, on_loss: Callable[[str], None]) -> None:
        self._world = world = MPI.COMM_WORLD
        self.rank = world.rank
        self.size = world.size
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        library = ctypes.CDLL(MPI.__file__)  # a name is also looked up in what it links to
        functions = (
            ctypes.cast(library[f"MPI_{name}"], ctypes.c_void_p).value for name in ("Isend", "Irecv", "Test")
        )
        self.native = np.array([*functions, world.handle, MPI.FLOAT.handle, 0], np.uint64).view(np.int64)
        self._silence_seconds = silence_seconds
        self._on_loss = on_loss
        self._loss = ""
        self._leaving = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="octavo-ranks", daemon=True)
        self._watcher.start()

    def send(self, value: object, rank: int) -> None:
        with self._checked():
            self._wait_until(self._world.isend(value, rank, _VALUE_TAG).Test)

    def receive(self, rank: int) -> Any:
        with self._checked():
            self._wait_until(lambda: self._world.Iprobe(rank, _VALUE_TAG))
            return self._world.recv(None, rank, _VALUE_TAG)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        if self.rank:
            self.send(value, 0)
            return []
        return [value, *map(self.receive, self.others)]

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        if self.rank:
            received: T = self.receive(0)
            return received
        for rank in self.others:
            self.send(value, rank)
        return value

    def share(self, value: T) -> list[T]:
        """Returns every rank's value on every rank: an all-gather."""
        return self.broadcast(self.gather(value))

    def transfer(self, sends: Mapping[int, Floats], receives: Mapping[int, Floats]) -> None:
        with self._checked():
            requests = [self._world.Irecv(rows, rank, ROWS_TAG) for rank, rows in receives.items()]
            requests += [self._world.Isend(rows, rank, ROWS_TAG) for rank, rows in sends.items()]
            self._wait_until(lambda: MPI.Request.Testall(requests))

    def check(self) -> None:
        """Raises BackendLost if a rank has been lost."""
        if self.native[MpiSlot.BROKEN]:
            raise BackendLost(self._loss or "A message between ranks has failed.")

    def lose(self, message: str) -> None:
        """Records a loss, which ends every wait in Python and in emitted code.

        Any thread or signal handler may call it.
        """
        self._loss = self._loss or message
        self.native[MpiSlot.BROKEN] = 1

    def fail(self) -> None:
        """Tells the others that this rank is giving up, so that they need not wait for its silence."""
        if self._leaving.is_set():
            return
        with suppress(MPI.Exception):
            for request in self._send_heartbeat(_FAILED):
                request.Test()

    def close(self) -> None:
        """Waits for the other ranks to close too, and then finalizes MPI."""
        self._leaving.set()
        self._watcher.join()
        self.check()
        MPI.Finalize()

    @contextmanager
    def _checked(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except MPI.Exception as error:
            self.lose(f"A message between ranks has failed: {str(error).partition(',')[0].strip()}.")
        self.check()

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not is_done():
            self.check()
            waited = time.monotonic() - began
            if pause := next((seconds for after, seconds in _BACKOFF if waited > after), 0):
                time.sleep(pause)
            else:
                os.sched_yield()

    def _watch(self) -> None:
        try:
            with self._checked():
                self._exchange_heartbeats()
        except BackendLost as loss:
            self._on_loss(str(loss))

    def _exchange_heartbeats(self) -> None:
        """Sends and receives heartbeats until every rank has said that it is leaving, or one is lost."""
        # Silence is counted in heartbeats and not by the clock, so that a pause of this process is not
        # blamed on the others.
        missed = dict.fromkeys(self.others, 0)
        status = bytearray(1)
        has_left = False
        sent: list[MPI.Request] = []
        while missed or not has_left:
            if not has_left:
                has_left = self._leaving.is_set()
                sent += self._send_heartbeat(_LEAVING if has_left else _ALIVE)
            time.sleep(_HEARTBEAT_SECONDS)
            self.check()  # MPI may crash if it is used after a loss
            sent = [request for request in sent if not request.Test()]
            for rank in list(missed):
                missed[rank] += 1
                while rank in missed and self._has_heartbeat(rank):
                    self._world.Recv(status, rank, _HEARTBEAT_TAG)
                    missed[rank] = 0
                    if status == _FAILED:
                        self.lose(f"Rank {rank} has failed.")
                    if status != _ALIVE:
                        del missed[rank]
                if missed.get(rank, 0) * _HEARTBEAT_SECONDS > self._silence_seconds:
                    self.lose(f"Rank {rank} has been silent for {self._silence_seconds} s.")
            self.check()

    def _has_heartbeat(self, rank: int) -> bool:
        """Whether a heartbeat is waiting. It probes twice, since the first may only make MPI fetch it."""
        return any(self._world.Iprobe(rank, _HEARTBEAT_TAG) for _ in range(2))

    def _send_heartbeat(self, status: bytes) -> list[MPI.Request]:
        return [self._world.Isend(status, rank, _HEARTBEAT_TAG) for rank in self.others]
