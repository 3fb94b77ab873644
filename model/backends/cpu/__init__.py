"""The default back end: the plan, compiled for this CPU.

`lowering` picks kernels for the ops, `kernels` emit LLVM code against an instruction set from `isa`,
`executable` compiles and links it, and `dispatch` runs it on all threads in one native call a step.
"""

from collections.abc import Sequence

from octavo.model.backends import paging
from octavo.model.backends.cpu.isa import InstructionSet, supported
from octavo.model.backends.cpu.lowering import lower
from octavo.model.backends.cpu.runtime.executable import Executable
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.backends.cpu.runtime.memory import Allocator, Arena
from octavo.model.backends.cpu.runtime.thread_pool import Helpers
from octavo.model.backends.cpu.sampling import CompiledSoftmax
from octavo.model.backends.cpu.weights import Weights
from octavo.model.backends.link import Link
from octavo.model.backends.softmax import Softmax
from octavo.model.plan import Plan
from octavo.model.plan.batch import Batch, Capacity, Chunk
from octavo.model.plan.ops import Rows
from octavo.model.plan.passes.fingerprint import fingerprint
from octavo.model.weights.types import Floats


class CpuBackend:
    """A token's logits are bit-identical whatever the batch, the pages and the number of threads."""

    warning = ""

    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        threads: int,
        isa: InstructionSet | None = None,
        memory: Allocator | None = None,
        link: Link | None = None,
    ) -> None:
        assert capacity.context <= plan.context_length
        isa, memory = isa or supported()[0], memory or Arena()
        self.capacity = capacity
        self.description = f"cpu, {isa.name}, {threads} thread{'s' * (threads > 1)}"
        self._vocab_size = plan.vocab_size
        self._inputs, weights = Inputs(capacity, threads, memory), Weights(isa, memory)
        program = lower(plan, capacity, self._inputs, weights, memory, link)
        buffers = program.place_buffers(capacity, memory, kept=plan.hidden)
        self._logits, self._hidden = (buffers[each][:, : each.width] for each in (plan.output, plan.hidden))
        with weights.loading(threads):
            self._executable = Executable(program, buffers, isa, threads, memory)
            self.softmax: Softmax = CompiledSoftmax(plan.output.width, isa)
        self._plan, self._weights, self._caches = plan, weights.arrays, program.caches
        self._helpers = Helpers(threads - 1, self._executable.assist)

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        batch = Batch.build(chunks, self._vocab_size, self.capacity)
        self._inputs.fill(batch)
        self._executable.run(self._helpers.wake)
        return self._logits[: len(batch.output_rows)]

    def hidden(self) -> Floats:
        return self._hidden[: self._inputs.row_count[Rows.OUTPUTS][0]]

    def read_page(self, page: int) -> bytes:
        return paging.read_page(self._caches, page)

    def write_page(self, page: int, contents: bytes) -> None:
        paging.write_page(self._caches, page, contents)

    def fingerprint(self) -> bytes:
        return fingerprint(self._plan, self._weights, self._executable.arithmetic)

    def close(self) -> None:
        self._helpers.close()
