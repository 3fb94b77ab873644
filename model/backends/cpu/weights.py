"""Moves weights from their files into the layouts that kernels read."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np

from octavo.model.backends.cpu.alignment import round_up
from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.cpu.panels import PanelLayout
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes, Floats

_WEIGHTS_PER_TASK = 1 << 19  # few enough that NumPy's temporaries stay in the cache


class Weights:
    """Hands out the arrays at once, and fills the matrices during `loading`."""

    def __init__(self, isa: InstructionSet, memory: Allocator) -> None:
        self.isa = isa
        self._memory = memory
        self._matrices: dict[tuple[Tensor, ...], Bytes] = {}
        self.arrays: list[Bytes | Floats] = []  # all that it has handed out
        self._pending: list[Callable[[], None]] = []

    def layout(self, tensor: Tensor) -> PanelLayout:
        return PanelLayout(tensor.type, tensor.columns, self.isa)

    def padded_rows(self, tensor: Tensor) -> int:
        return round_up(tensor.rows, self.layout(tensor).group_rows)

    def matrix(self, *stack: Tensor) -> Bytes:
        """Stacks tensors of one layout into [groups, panels, bytes]. Each is padded to whole groups."""
        if stack not in self._matrices:
            layout = self.layout(stack[0])
            groups = layout.allocate(sum(map(self.padded_rows, stack)), self._memory.zeros)
            self._matrices[stack] = groups
            self.arrays.append(groups.swapaxes(0, 1))  # in the order of its memory
            for tensor in stack:
                self._queue_packing(tensor, layout, groups)
                groups = groups[self.padded_rows(tensor) // layout.group_rows :]
        return self._matrices[stack]

    def _queue_packing(self, tensor: Tensor, layout: PanelLayout, groups: Bytes) -> None:
        rows = tensor.rows if tensor.indivisible else 1 + _WEIGHTS_PER_TASK // layout.columns
        rows_per_task = round_up(rows, layout.group_rows)
        for start in range(0, tensor.rows, rows_per_task):
            stop = min(start + rows_per_task, tensor.rows)
            target = groups[start // layout.group_rows :]
            self._pending.append(partial(_pack, layout, tensor, start, stop, target))

    def vectors(self, stack: Sequence[Tensor | None], widths: Sequence[int]) -> Floats:
        """Lays vectors end to end, each padded to its width. One that is absent is zeros."""
        array = self._memory.zeros((sum(widths),), np.float32)
        _fill(array, stack, widths)
        self.arrays.append(array)
        return array

    def table(self, parts: Sequence[Tensor | None], widths: Sequence[int]) -> Floats:
        """Lays matrices side by side as float32, each padded to its width. One that is absent is zeros."""
        rows = max(tensor.rows for tensor in parts if tensor)
        array = self._memory.zeros((rows, sum(widths)), np.float32)
        _fill(array, parts, widths)
        self.arrays.append(array)
        return array

    @contextmanager
    def loading(self, threads: int) -> Iterator[None]:
        """Fills the matrices on other threads, while the caller does something else."""
        pool = ThreadPoolExecutor(threads)
        try:
            tasks = [pool.submit(pack) for pack in self._pending]
            yield
            for task in tasks:
                task.result()
        finally:
            pool.shutdown(cancel_futures=True)  # so that an error or Ctrl-C does not wait for the rest
        self._pending.clear()


def _fill(array: Floats, parts: Sequence[Tensor | None], widths: Sequence[int]) -> None:
    """Copies tensors into neighbouring runs of columns."""
    starts = np.cumsum([0, *widths[:-1]])
    for tensor, start in zip(parts, starts, strict=True):
        if tensor is not None:
            array[..., start : start + tensor.columns] = tensor.values()


def _pack(layout: PanelLayout, tensor: Tensor, start: int, stop: int, groups: Bytes) -> None:
    layout.pack(tensor.read(start, stop), groups)
