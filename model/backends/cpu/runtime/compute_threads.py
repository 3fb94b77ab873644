"""The threads that run steps. Several models may share them, and then take turns, a step each."""

import threading
from collections.abc import Callable

import numpy as np

from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.cpu.llvm.ir import Module
from octavo.model.backends.cpu.llvm.jit import MachineCode
from octavo.model.backends.cpu.runtime import dispatch
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.backends.cpu.runtime.thread_pool import ThreadPool


class ComputeThreads:
    """The caller's thread and its workers.

    If each model had a pool of its own, its idle workers would spin on the cores that another's step needs.
    """

    def __init__(self, count: int, isa: InstructionSet, memory: Allocator) -> None:
        self.count = count
        module = Module()
        dispatch.emit_dispatch(module)
        self._code = MachineCode(module, isa)
        self._lead = self._code.function("lead", 3)
        self._lead_jobs = self._code.function("lead_jobs", 5)
        self._shared = memory.zeros((dispatch.QUEUES + count * dispatch.WORD_SPACING,), np.int64)
        self._shared[dispatch.THREADS] = count
        self._state = self._shared.ctypes.data
        self._turn = threading.Lock()
        self._users = 1
        self._counting = threading.Lock()  # one model may be loaded while another is closed
        worker_loop = self._code.function("worker_loop", 2)
        self._pool = ThreadPool(count - 1, lambda thread: worker_loop(self._state, thread))

    def share(self) -> "ComputeThreads":
        """Adds a user. The workers stop when every user has called `close`."""
        with self._counting:
            self._users += 1
        return self

    def run(self, table: int, num_phases: int) -> None:
        """Runs one step of a program, in one native call."""
        self._take_turn(self._lead, table, num_phases)

    def run_jobs(self, table: int, phase: int, jobs: range) -> None:
        """Runs some jobs of one phase of a program."""
        self._take_turn(self._lead_jobs, table, phase, jobs.start, len(jobs))

    def _take_turn(self, lead: Callable[..., None], *arguments: int) -> None:
        with self._turn:
            # Announced first: this thread may lose the GIL before the call, for longer than a worker waits.
            self._shared[dispatch.STEPPING] = 1
            try:
                self._pool.wake()
                lead(self._state, *arguments)
            finally:
                self._shared[dispatch.STEPPING] = 0  # or after a Ctrl-C here, the workers would wait for ever

    def close(self) -> None:
        with self._counting:
            self._users -= 1
            if not self._users:
                self._pool.close()
