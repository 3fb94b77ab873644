"""A plan as the CPU runs it: phases, one after the other, each made of jobs that threads share."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.cpu.alignment import round_up
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.plan.batch import Capacity
from octavo.model.plan.ops import Buffer, Rows
from octavo.model.weights.types import Floats


@dataclass
class Phase:
    """Independent jobs, ceil(count / per_slice) * jobs_per_slice of them. A job makes each call in turn."""

    calls: list[Call]
    count: NDArray[np.int64]  # only the first number is read, and each batch can set it
    per_slice: int = 1
    jobs_per_slice: int = 1
    reserved: tuple[Buffer, ...] = ()  # buffers that need memory although no call names them


class View(NamedTuple):
    """Where a buffer lies within a wider one, as Q does in the output of a fused QKV matmul."""

    base: Buffer
    first_column: int


@dataclass
class Program:
    phases: list[Phase] = field(default_factory=list)
    views: dict[Buffer, View] = field(default_factory=dict)
    max_top_k: int = 0  # the most experts that a token goes to

    def kernels(self) -> dict[str, Call]:
        """Names each function that must be compiled, and gives the first call that needs it."""
        firsts: dict[Hashable, Call] = {}
        for phase in self.phases:
            for call in phase.calls:
                firsts.setdefault(call.specialization, call)
        return {f"{call.emit.__name__}_{number}": call for number, call in enumerate(firsts.values())}

    def allocate_buffers(self, capacity: Capacity, memory: Allocator, keep: Buffer) -> dict[Buffer, Floats]:
        """Gives each buffer its memory, which passes to another once the last phase that uses it is over.

        The memory of `keep` is never passed on, since the caller reads it after the step.
        """
        used = [self._base_buffers(phase) for phase in self.phases]
        last_use = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
        del last_use[self.views[keep].base if keep in self.views else keep]
        rows = {
            Rows.TOKENS: capacity.tokens,
            Rows.OUTPUTS: capacity.outputs,
            Rows.ROUTES: capacity.tokens * self.max_top_k,
        }
        arrays: dict[Buffer, Floats] = {}
        free: dict[tuple[int, ...], list[Floats]] = defaultdict(list)
        for number, buffers in enumerate(used):
            for buffer in buffers:
                if buffer not in arrays:
                    # An odd number of cache lines, so that a tile's rows do not compete for one cache set.
                    shape = (rows[buffer.rows], round_up(buffer.width, 16) | 16)
                    arrays[buffer] = free[shape].pop() if free[shape] else memory.zeros(shape, np.float32)
            for buffer in buffers:
                if last_use.get(buffer) == number:
                    free[arrays[buffer].shape].append(arrays[buffer])
        views = {buffer: arrays[view.base][:, view.first_column :] for buffer, view in self.views.items()}
        return arrays | views

    def _base_buffers(self, phase: Phase) -> list[Buffer]:
        """Lists the buffers whose memory a phase uses, each once. A view counts as its base."""
        named = [array for call in phase.calls for array in call.arrays if isinstance(array, Buffer)]
        bases = (self.views[each].base if each in self.views else each for each in [*named, *phase.reserved])
        return list(dict.fromkeys(bases))
