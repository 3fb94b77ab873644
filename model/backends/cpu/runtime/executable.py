"""Compiles a program's kernels, and links them and their arguments into the table that `dispatch` walks."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.ir import Module
from octavo.model.backends.cpu.llvm.jit import MachineCode
from octavo.model.backends.cpu.runtime import dispatch
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.backends.cpu.runtime.program import Call, Program
from octavo.model.plan.ops import Buffer
from octavo.model.weights.types import Floats


class Executable:
    def __init__(
        self,
        program: Program,
        buffers: Mapping[Buffer, Floats],
        isa: InstructionSet,
        threads: int,
        memory: Allocator,
    ) -> None:
        self._buffers, self._memory = buffers, memory
        self._alive: list[NDArray[Any]] = []  # native code holds only their addresses

        module = Module()
        names: dict[tuple[Hashable, Hashable], str] = {}
        for emit, constants, _ in (call for phase in program.phases for call in phase.calls):
            if (emit, constants) not in names:
                names[emit, constants] = name = f"{emit.__name__}_{len(names)}"
                kernel = Kernel(module, name, isa)
                emit(kernel, *constants)
                kernel.finish()
        self.arithmetic = f"{isa.name} {sha256(str(module).encode()).hexdigest()}"  # whatever the threads
        dispatch.emit_dispatch(module, threads)
        self._code = MachineCode(module, isa)
        kernels = {key: self._code.address(name) for key, name in names.items()}

        assert len(program.phases) <= dispatch.MAX_PHASES
        table = []
        for phase in program.phases:
            calls = [(kernels[call.emit, call.constants], self._arguments(call)) for call in phase.calls]
            count = self._address(phase.count)
            table.append((self._words(calls), len(calls), count, phase.per_slice, phase.jobs_per_slice))
        self._table, self._phases = self._words(table), len(table)
        self._shared = memory.zeros((dispatch.RANGES + threads * dispatch.WORD_SPACING,), np.int64)
        self._state = self._address(self._shared)
        self._lead, self._assist = self._code.function("lead", 3), self._code.function("assist", 3)

    def run(self, wake_helpers: Callable[[], None]) -> None:
        """Runs one step, in one native call."""
        # Announced first: this thread may lose the GIL before the call, for longer than a helper would wait.
        self._shared[dispatch.STEPPING] = 1
        try:
            wake_helpers()
            self._lead(self._state, self._table, self._phases)
        finally:
            self._shared[dispatch.STEPPING] = 0  # or after a Ctrl-C here, the helpers would wait for ever

    def assist(self, thread: int) -> None:
        self._assist(self._state, self._table, thread)

    def _arguments(self, call: Call) -> int:
        arrays = [self._buffers[a] if isinstance(a, Buffer) else a for a in call.arguments]
        return self._words([(self._address(array), array.strides[0], len(array)) for array in arrays])

    def _words(self, rows: Sequence[tuple[int, ...]]) -> int:
        array = self._memory.zeros((len(rows), len(rows[0])), np.int64)
        array[...] = rows
        return self._address(array)

    def _address(self, array: NDArray[Any]) -> int:
        self._alive.append(array)
        return array.ctypes.data
