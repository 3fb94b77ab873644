"""Lowers the ops that cross between ranks: rows are staged, sent, and then added up or copied out."""

import numpy as np

from octavo.model.backends.cpu.isa.spin_wait import SCHED_YIELD
from octavo.model.backends.cpu.kernels import rowwise
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.kernels.transfer import Message, transfer
from octavo.model.backends.cpu.lowering.builder import ProgramBuilder
from octavo.model.backends.cpu.runtime.program import View
from octavo.model.backends.link import Link, MpiSlot
from octavo.model.plan import ops
from octavo.model.plan.ops import Buffer, Rows
from octavo.model.weights.types import Floats


class Collectives:
    """Adds one rank's side of each collective op to a program."""

    def __init__(self, builder: ProgramBuilder, link: Link) -> None:
        self._builder = builder
        self._link = link
        self._staging_arrays: dict[tuple[Rows, int, int], Floats] = {}

    def lower(self, op: ops.Collective) -> None:
        match op:
            case ops.Send():
                self._send(op)
            case ops.Receive():
                self._receive(op)
            case ops.AllReduce():
                self._all_reduce(op)
            case ops.Gather():
                self._gather(op)

    def _send(self, op: ops.Send) -> None:
        rows = op.x.rows
        staged = self._staging(rows, op.x.width, self._link.rank)
        self._copy(rows, staged, op.x, op.x.width)
        # Nothing writes the op's output, but it may be the plan's, and so it needs memory.
        self._transfer(rows, sends={op.rank: staged}, receives={}, reserved=(op.out,))

    def _receive(self, op: ops.Receive) -> None:
        rows = op.out.rows
        staged = self._staging(rows, op.out.width, op.rank)
        self._transfer(rows, sends={}, receives={op.rank: staged})
        self._copy(rows, op.out, staged, op.out.width)

    def _all_reduce(self, op: ops.AllReduce) -> None:
        rows = op.x.rows
        staged = {rank: self._staging(rows, op.x.width, rank) for rank in op.ranks}
        own = staged[self._link.rank]
        others = {rank: array for rank, array in staged.items() if rank != self._link.rank}
        self._copy(rows, own, op.x, op.x.width)
        self._transfer(rows, sends=dict.fromkeys(others, own), receives=others)
        total: Buffer | Floats = staged[op.ranks[0]]
        for rank in op.ranks[1:]:
            add = Call(rowwise.add, out=op.out, x=total, y=staged[rank], width=op.x.width)
            self._builder.add_rowwise(rows, add)
            total = op.out

    def _gather(self, op: ops.Gather) -> None:
        rows = op.x.rows
        # Each rank sends one column more than is kept.
        others = zip(op.ranks[1:], op.widths[1:], strict=True)
        staged = {rank: self._staging(rows, width + 1, rank) for rank, width in others}
        self._transfer(rows, sends={}, receives=staged)
        sources: list[Buffer | Floats] = [op.x, *staged.values()]
        first_column = 0
        for source, width in zip(sources, op.widths, strict=True):
            columns = Buffer("gathered", rows, width)
            self._builder.program.views[columns] = View(op.out, first_column)
            self._copy(rows, columns, source, width)
            first_column += width

    def _staging(self, rows: Rows, width: int, rank: int) -> Floats:
        """Returns an array for one rank's rows, with no padding between them.

        A transfer ends before the next begins, so all transfers of one shape share the array.
        """
        key = (rows, width, rank)
        if key not in self._staging_arrays:
            capacity = self._builder.capacity
            max_rows = capacity.tokens if rows is Rows.TOKENS else capacity.outputs
            self._staging_arrays[key] = self._builder.memory.zeros((max_rows, width), np.float32)
        return self._staging_arrays[key]

    def _copy(self, rows: Rows, out: Buffer | Floats, x: Buffer | Floats, width: int) -> None:
        self._builder.add_rowwise(rows, Call(rowwise.scale, out=out, x=x, width=width, factor=1.0))

    def _transfer(
        self,
        rows: Rows,
        sends: dict[int, Floats],
        receives: dict[int, Floats],
        reserved: tuple[Buffer, ...] = (),
    ) -> None:
        """Adds a phase that exchanges staged arrays with these ranks, all at once."""
        messages = [Message(MpiSlot.IRECV, rank, array.shape[1]) for rank, array in receives.items()]
        messages += [Message(MpiSlot.ISEND, rank, array.shape[1]) for rank, array in sends.items()]
        call = Call(
            transfer,
            mpi=self._link.native,
            num_rows=self._builder.inputs.num_rows[rows],
            sched_yield=np.array([SCHED_YIELD], np.int64),
            staged=(*receives.values(), *sends.values()),
            messages=tuple(messages),
        )
        self._builder.add_single_job(call, reserved)
