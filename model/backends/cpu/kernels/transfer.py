"""Calls MPI from inside a step, so that a shard's step too is one native call."""

from typing import NamedTuple

from octavo.model.backends.cpu.isa.spin_wait import spin_wait
from octavo.model.backends.cpu.kernels.kernel import F32Array, I64Array, Kernel
from octavo.model.backends.cpu.llvm.emit import Value, Variable
from octavo.model.backends.cpu.llvm.ir import I32, I64
from octavo.model.backends.link import ROWS_TAG, MpiSlot


class Message(NamedTuple):
    function: int  # Native.ISEND or Native.IRECV
    peer: int  # the other rank
    width: int  # floats in a row


def transfer(
    k: Kernel,
    mpi: I64Array,
    num_rows: I64Array,
    sched_yield: I64Array,
    staged: tuple[F32Array, ...],
    *,
    messages: tuple[Message, ...],
) -> None:
    """Starts every send and receive, and waits until all are done or a rank is lost.

    Shapes: mpi has the words of `MpiSlot`; num_rows and sched_yield [1]; staged has a contiguous
        [rows, width] for each message.
    Job: there is only one, which the leader runs.
    Loops: messages, to start them; then messages, and polls of each.

    It polls because MPI's own waiting never yields the core to the event loop, and never ends if a rank is
    gone. Functions' addresses are arguments because the code's text is part of what names a KV page on disk.
    """
    requests = k.scratch(I64, len(messages))
    status = k.scratch(I64, 8)
    is_done = k.scratch(I32, 1)

    def is_connected() -> Value:
        return (mpi + MpiSlot.BROKEN).load_acquire().equals(0)

    def call_mpi(function: int, *arguments: Value | int) -> None:
        with k.if_(is_connected()), k.if_(k.call_for_status(mpi[function], *arguments) > 0):
            (mpi + MpiSlot.BROKEN).store_release(1)

    for number, (message, array) in enumerate(zip(messages, staged, strict=True)):
        envelope = (message.peer, ROWS_TAG, mpi[MpiSlot.COMMUNICATOR])
        data = (array.address, num_rows[0] * message.width, mpi[MpiSlot.FLOAT])
        call_mpi(message.function, *data, *envelope, (requests + number).address)
    for number in range(len(messages)):
        turns = Variable(k.index(0))
        is_done.store(k.constant(I32, 0))
        with k.while_(lambda: is_done[0].equals(0) & is_connected()):
            spin_wait(k, turns, sched_yield[0])
            call_mpi(MpiSlot.TEST, (requests + number).address, is_done.address, status.address)
