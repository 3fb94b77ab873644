"""A plan as the CPU runs it: phases, one after the other, each made of jobs that threads share."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.cpu.panels import round_up
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.plan.batch import Capacity
from octavo.model.plan.ops import Buffer, Rows
from octavo.model.weights.types import Bytes, Floats


class Call(NamedTuple):
    emit: Callable[..., None]  # emit(kernel, *constants); calls that agree in both share their code
    constants: tuple[Hashable, ...]
    arguments: tuple[Buffer | NDArray[Any], ...]


@dataclass
class Phase:
    """Has ceil(count / per_slice) * jobs_per_slice jobs. A job makes each call in turn."""

    calls: list[Call]
    count: NDArray[np.int64]  # its first number, which each batch sets
    per_slice: int = 1
    jobs_per_slice: int = 1


@dataclass
class Program:
    phases: list[Phase] = field(default_factory=list)
    parts: dict[Buffer, tuple[Buffer, int]] = field(default_factory=dict)  # -> the whole, and a first column
    caches: list[Bytes] = field(default_factory=list)  # each attention op's, as [pages, bytes]
    routes: int = 0  # the most experts that a token goes to

    def place_buffers(self, capacity: Capacity, memory: Allocator, kept: Buffer) -> dict[Buffer, Floats]:
        """Gives each buffer its memory, which passes to another once the last phase that uses it is over."""
        used = [self._wholes(phase) for phase in self.phases]
        last_use = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
        del last_use[kept]
        rows = {
            Rows.TOKENS: capacity.tokens,
            Rows.OUTPUTS: capacity.outputs,
            Rows.ROUTES: capacity.tokens * self.routes,
        }
        arrays: dict[Buffer, Floats] = {}
        spare: dict[tuple[int, ...], list[Floats]] = defaultdict(list)
        for number, buffers in enumerate(used):
            for buffer in buffers:
                if buffer not in arrays:
                    # An odd number of cache lines, so that a tile's rows do not compete for one cache set.
                    shape = rows[buffer.rows], round_up(buffer.width, 16) | 16
                    arrays[buffer] = spare[shape].pop() if spare[shape] else memory.zeros(shape, np.float32)
            for buffer in buffers:
                if last_use.get(buffer) == number:
                    spare[arrays[buffer].shape].append(arrays[buffer])
        return arrays | {part: arrays[whole][:, column:] for part, (whole, column) in self.parts.items()}

    def _wholes(self, phase: Phase) -> list[Buffer]:
        buffers = (a for call in phase.calls for a in call.arguments if isinstance(a, Buffer))
        return list(dict.fromkeys(self.parts[b][0] if b in self.parts else b for b in buffers))
