"""Collects kernel calls into as few phases as their dependencies allow."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.backends.cpu.runtime.program import Phase, Program
from octavo.model.backends.cpu.weights import Weights
from octavo.model.backends.host_caches import HostCaches
from octavo.model.plan.batch import Capacity
from octavo.model.plan.ops import Attention, Buffer, Rows
from octavo.model.weights.types import Bytes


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
        self._open_rows: Rows | None = None  # set while the last phase has a job for each of these rows

    def add_rowwise(self, rows: Rows, call: Call) -> None:
        """Adds a call that has a job for each row, and fuses it into the last phase if that has the same.

        A row depends only on the same row of earlier calls, so no thread has to wait between them.
        """
        if self._open_rows is not rows:
            self.program.phases.append(Phase([], self.inputs.num_rows[rows]))
            self._open_rows = rows
        self.program.phases[-1].calls.append(call)

    def add_phase(self, phase: Phase) -> None:
        """Adds a phase into which no later call is fused."""
        self.program.phases.append(phase)
        self._open_rows = None

    def add_single_job(self, call: Call, reserved: tuple[Buffer, ...] = ()) -> None:
        """Adds a phase of one job, which the leader runs itself."""
        count = self.memory.zeros((1,), np.int64)
        count[0] = 1
        self.add_phase(Phase([call], count, reserved=reserved))


Lowering: TypeAlias = Callable[[ProgramBuilder, Any], None]  # adds an op's calls to the program
