"""Lowers the ops that cross between ranks: rows are packed, sent, and then added up or unpacked."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.cpu.kernels import rowwise
from octavo.model.backends.cpu.kernels.transfer import transfer
from octavo.model.backends.cpu.runtime.dispatch import SCHED_YIELD
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.backends.cpu.runtime.program import Call, Phase, Program
from octavo.model.backends.link import Link, Native
from octavo.model.plan import ops
from octavo.model.plan.batch import Capacity
from octavo.model.plan.ops import Buffer, Rows
from octavo.model.weights.types import Floats


class Collectives:
    def __init__(
        self, link: Link, capacity: Capacity, inputs: Inputs, program: Program, memory: Allocator
    ) -> None:
        self._link, self._capacity, self._inputs = link, capacity, inputs
        self._program, self._memory = program, memory
        self._boxes: dict[tuple[Rows, int, int], Floats] = {}
        self._one = memory.zeros((1,), np.int64)
        self._one[0] = 1

    def lower(self, op: ops.Collective) -> Iterator[Phase | tuple[Rows, Call]]:
        """Phases, and calls that have a job for each row."""
        me, rows = self._link.rank, (op.out if isinstance(op, ops.Receive) else op.x).rows
        match op:
            case ops.Send():
                yield rows, _copy(box := self._box(rows, op.x.width, me), op.x, op.x.width)
                yield self._transfer(rows, {op.rank: box}, {}, op.out)
            case ops.Receive():
                yield self._transfer(rows, {}, {op.rank: (box := self._box(rows, op.out.width, op.rank))})
                yield rows, _copy(op.out, box, op.out.width)
            case ops.AllReduce():
                boxes = {rank: self._box(rows, op.x.width, rank) for rank in op.ranks}
                others = {rank: box for rank, box in boxes.items() if rank != me}
                yield rows, _copy(boxes[me], op.x, op.x.width)
                yield self._transfer(rows, dict.fromkeys(others, boxes[me]), others)
                first, *rest = boxes.values()
                for number, box in enumerate(rest):
                    yield rows, Call(rowwise.add, (op.x.width,), (op.out, op.out if number else first, box))
            case ops.Gather():
                boxes = {
                    r: self._box(rows, w + 1, r) for r, w in zip(op.ranks[1:], op.widths[1:], strict=True)
                }
                yield self._transfer(rows, {}, boxes)
                sources: list[Buffer | Floats] = [op.x, *boxes.values()]
                for source, width, start in zip(
                    sources, op.widths, accumulate(op.widths, initial=0), strict=False
                ):
                    self._program.parts[part := Buffer("gathered", rows, width)] = op.out, start
                    yield rows, _copy(part, source, width)

    def _box(self, rows: Rows, width: int, rank: int) -> Floats:
        """Rows with no gaps between them. A transfer ends before the next begins, so all share these."""
        if (rows, width, rank) not in self._boxes:
            most = self._capacity.tokens if rows is Rows.TOKENS else self._capacity.outputs
            self._boxes[rows, width, rank] = self._memory.zeros((most, width), np.float32)
        return self._boxes[rows, width, rank]

    def _transfer(
        self, rows: Rows, sends: dict[int, Floats], receives: dict[int, Floats], *unused: Buffer
    ) -> Phase:
        """`unused` gets memory by being named here."""
        messages = [(Native.IRECV, *each) for each in receives.items()] + [
            (Native.ISEND, *each) for each in sends.items()
        ]
        constants = tuple((function, rank, box.shape[1]) for function, rank, box in messages)
        arguments: tuple[Buffer | NDArray[Any], ...] = (
            self._link.native,
            self._inputs.row_count[rows],
            np.array([SCHED_YIELD], np.int64),
            *(box for *_, box in messages),
            *unused,
        )
        return Phase([Call(transfer, (constants,), arguments)], self._one)


def _copy(out: Buffer | Floats, x: Buffer | Floats, width: int) -> Call:
    return Call(rowwise.scale, (width, 1.0), (out, x))
