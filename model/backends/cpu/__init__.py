"""The default back end: the plan, compiled for this CPU. docs/cpu.md walks through it.

`lowering` picks kernels for the ops. `kernels` emit their code through `llvm`, for an instruction set from
`isa`. `runtime` links them, and runs a step on all threads in one native call.
"""

from collections.abc import Generator, Sequence
from statistics import median_low

import numpy as np

from octavo.model.backends.cpu.isa import InstructionSet, supported
from octavo.model.backends.cpu.kernels.int16_matmul import int16_matmul
from octavo.model.backends.cpu.lowering import lower
from octavo.model.backends.cpu.lowering.builder import ProgramBuilder
from octavo.model.backends.cpu.runtime.compute_threads import ComputeThreads
from octavo.model.backends.cpu.runtime.executable import Executable
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.backends.cpu.runtime.memory import Allocator, Arena
from octavo.model.backends.cpu.runtime.slices import run_in_slices
from octavo.model.backends.cpu.sampling import CompiledSoftmax
from octavo.model.backends.cpu.weights import Weights
from octavo.model.backends.host_caches import HostCaches
from octavo.model.backends.link import Link
from octavo.model.backends.sampling import Softmax
from octavo.model.plan import Plan
from octavo.model.plan.batch import Capacity, Chunk
from octavo.model.plan.caches import CacheKind
from octavo.model.plan.ops import Linear, Rows
from octavo.model.plan.passes.fingerprint import fingerprint
from octavo.model.weights.types import Floats


class CpuBackend:
    """Compiles a plan and runs it. A token's logits do not depend on the batch, the pages or the threads."""

    warning = ""

    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        threads: int,
        isa: InstructionSet | None = None,
        memory: Allocator | None = None,
        link: Link | None = None,
        beside: "CpuBackend | ComputeThreads | None" = None,
    ) -> None:
        """`beside` is as many threads, or a back end that has them. This one then shares them."""
        assert capacity.context <= plan.context_length
        isa = isa or supported()[0]
        memory = memory or Arena()
        self.capacity = capacity
        self.isa = isa
        self.num_threads = threads
        self.description = f"cpu, {isa.name}, {threads} {'threads' if threads > 1 else 'thread'}"
        self._plan = plan
        self._vocab_size = plan.vocab_size
        self._inputs = Inputs(capacity, threads, memory)

        isa = isa.fitted_to(_usual_width(plan), threads)
        weights = Weights(isa, memory)
        self._caches = HostCaches(capacity, lambda *shape: memory.zeros(shape, np.uint8))
        builder = ProgramBuilder(capacity, self._inputs, weights, self._caches, memory)
        program = lower(plan, builder, link)
        if any(call.emit is int16_matmul for call in program.kernels().values()):
            self.description += ", matmuls in int16"
        buffers = program.allocate_buffers(capacity, memory, keep=plan.hidden)
        self._logits = buffers[plan.output][:, : plan.output.width]
        self._hidden = buffers[plan.hidden][:, : plan.hidden.width]
        self._weights = weights.arrays

        with weights.loading(threads):  # other threads pack the weights while this one compiles
            self._executable = Executable(program, buffers, isa, memory)
            self.softmax: Softmax = CompiledSoftmax(plan.output.width, isa)
        shared = beside._threads if isinstance(beside, CpuBackend) else beside
        self._threads: ComputeThreads = shared.share() if shared else ComputeThreads(threads, isa, memory)
        assert self._threads.count == threads

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        outputs = self._inputs.load(chunks, self._vocab_size)
        self._threads.run(self._executable.table, len(self._executable.phases))
        return self._logits[:outputs]

    def forward_in_slices(self, chunks: Sequence[Chunk]) -> Generator[None, None, Floats]:
        """Does what `forward` does, and yields every few hundredths of a second."""
        outputs = self._inputs.load(chunks, self._vocab_size)
        yield from run_in_slices(self._executable, self._threads)
        return self._logits[:outputs]

    def hidden(self) -> Floats:
        return self._hidden[: self._inputs.num_rows[Rows.OUTPUTS][0]]

    def read_slot(self, kind: CacheKind, slot: int) -> bytes:
        return self._caches.read(kind, slot)

    def write_slot(self, kind: CacheKind, slot: int, contents: bytes) -> None:
        self._caches.write(kind, slot, contents)

    def discard_slot(self, kind: CacheKind, slot: int) -> None:
        self._caches.discard(kind, slot)

    def fingerprint(self) -> bytes:
        return fingerprint(self._plan, self._weights, self._executable.arithmetic)

    def close(self) -> None:
        self._threads.close()


def _usual_width(plan: Plan) -> int:
    """Finds the layers' hidden size, which most linears read. A tower's result has another."""
    return median_low([op.weight.columns for op in plan.ops if isinstance(op, Linear)] or [0])
