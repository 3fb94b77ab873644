"""Compiles a program's kernels, and links them and their arguments into the table that `dispatch` walks."""

from collections.abc import Hashable, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.llvm.ir import Module
from octavo.model.backends.cpu.llvm.jit import MachineCode
from octavo.model.backends.cpu.runtime import dispatch
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.backends.cpu.runtime.program import Program
from octavo.model.plan.ops import Buffer
from octavo.model.weights.types import Floats


class Executable:
    """A program as machine code, with the address of every argument fixed."""

    def __init__(
        self,
        program: Program,
        buffers: Mapping[Buffer, Floats],
        isa: InstructionSet,
        memory: Allocator,
    ) -> None:
        self._buffers = buffers
        self._memory = memory
        self._keep_alive: list[NDArray[Any]] = []  # native code holds only their addresses

        module = Module()
        names: dict[Hashable, str] = {}
        for name, call in program.kernels().items():
            call.emit_into(module, name, isa)
            names[call.specialization] = name
        self.arithmetic = f"{isa.name} {sha256(str(module).encode()).hexdigest()}"  # names KV pages on disk
        self._code = MachineCode(module, isa)

        assert len(program.phases) <= dispatch.MAX_PHASES
        self.table = self._link(program, {key: self._code.address(name) for key, name in names.items()})
        self.phases = program.phases

    def _link(self, program: Program, kernels: Mapping[Hashable, int]) -> int:
        """Writes the table of phases, given each kernel's address, and returns the table's own."""
        table = []
        for phase in program.phases:
            calls = [(kernels[call.specialization], self._write_arguments(call)) for call in phase.calls]
            count = self._address(phase.count)
            table.append((self._write(calls), len(calls), count, phase.per_slice, phase.jobs_per_slice))
        return self._write(table)

    def _write_arguments(self, call: Call) -> int:
        """Writes the words that `kernel.Array` reads, for each of a call's arrays."""
        arrays = [self._buffers[each] if isinstance(each, Buffer) else each for each in call.arrays]
        return self._write([(self._address(array), array.strides[0], len(array)) for array in arrays])

    def _write(self, rows: Sequence[tuple[int, ...]]) -> int:
        """Copies rows of 64-bit words into native memory, and returns their address."""
        array = self._memory.zeros((len(rows), len(rows[0])), np.int64)
        array[...] = rows
        return self._address(array)

    def _address(self, array: NDArray[Any]) -> int:
        self._keep_alive.append(array)
        return array.ctypes.data
