"""Collects kernel calls into as few phases as their dependencies allow."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from octavo.model.backends.cpu.kernels import quantize
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.backends.cpu.runtime.program import Phase, Program
from octavo.model.backends.cpu.weights import Weights
from octavo.model.backends.host_caches import HostCaches
from octavo.model.plan.batch import Capacity
from octavo.model.plan.ops import Attention, Buffer, Rows
from octavo.model.weights.types import Bytes

_LEAST_PIECE = 1024  # columns, which take about as long as it does to hand a job to another thread


class _RowJobs(NamedTuple):
    """How a phase cuts rows into jobs. Calls can share a phase only if they cut at the same columns."""

    rows: Rows
    pieces: int = 1  # of each row
    width: int | None = None  # of a row that is in several pieces


class ProgramBuilder:
    """The program so far, and what the lowering of every op draws on."""

    def __init__(
        self, capacity: Capacity, inputs: Inputs, weights: Weights, caches: HostCaches, memory: Allocator
    ) -> None:
        self.program = Program()
        self.capacity = capacity
        self.inputs = inputs
        self.weights = weights
        self.caches = caches
        self.memory = memory
        # What one op has made, and later ones use again.
        self.quantized: dict[Buffer, Buffer] = {}
        self.kv_caches: dict[str, tuple[Attention, Bytes]] = {}  # by the name of the op's output
        self._open_jobs: _RowJobs | None = None  # set while further calls may join the last phase

    def add_rowwise(self, rows: Rows, call: Call) -> None:
        """Adds a call that has a job for each row, and fuses it into the last phase if that has the same.

        A row depends only on the same row of earlier calls, so no thread has to wait between them.
        """
        self._add_to_row_jobs(_RowJobs(rows), call)

    def add_blockwise(self, x: Buffer, call_for: Callable[[int], Call], block: int = quantize.BLOCK) -> None:
        """Adds `call_for(pieces)`, which takes each row of `x` in that many pieces of whole blocks.

        In a step of few rows, the other threads would idle while one did a wide row. But rows stay whole
        where the call can then join the last phase.
        """
        jobs = _RowJobs(x.rows)
        if jobs != self._open_jobs:
            counts = range(x.width // _LEAST_PIECE, 1, -1)
            if pieces := next((count for count in counts if x.width % (count * block) == 0), 0):
                jobs = _RowJobs(x.rows, pieces, x.width)
        self._add_to_row_jobs(jobs, call_for(jobs.pieces))

    def _add_to_row_jobs(self, jobs: _RowJobs, call: Call) -> None:
        if jobs != self._open_jobs:
            self.program.phases.append(Phase([], self.inputs.num_rows[jobs.rows], jobs_per_slice=jobs.pieces))
            self._open_jobs = jobs
        self.program.phases[-1].calls.append(call)

    def add_phase(self, phase: Phase) -> None:
        """Adds a phase into which no later call is fused."""
        self.program.phases.append(phase)
        self._open_jobs = None

    def add_single_job(self, call: Call, reserved: tuple[Buffer, ...] = ()) -> None:
        """Adds a phase of one job, which the leader runs itself."""
        count = self.memory.zeros((1,), np.int64)
        count[0] = 1
        self.add_phase(Phase([call], count, reserved=reserved))


Lowering: TypeAlias = Callable[[ProgramBuilder, Any], None]  # adds an op's calls to the program
