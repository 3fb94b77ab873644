"""Calls MPI from inside a step, so that a shard's step too is one native call."""

from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32, I64
from octavo.model.backends.cpu.runtime import dispatch
from octavo.model.backends.link import ROWS_TAG, Native

Message = tuple[int, int, int]  # ISEND or IRECV, the other rank, and the floats in a row


def transfer(k: Kernel, messages: tuple[Message, ...]) -> None:
    """One job, which the leading thread does. It polls, because MPI's own waiting never yields the core to
    the event loop and never ends if a rank is gone.
    """
    # Addresses are arguments, since the code's text is part of what names a KV page on disk.
    mpi, rows, sched_yield, *boxes = k.arguments(I64, I64, I64, *[F32] * len(messages))
    requests, status, is_done = k.scratch(I64, len(messages)), k.scratch(I64, 8), k.scratch(I32, 1)

    def call(function: int, *arguments: Value | int) -> None:
        with k.when(is_whole()), k.when(k.call_for_status(mpi[function], *arguments) > 0):
            (mpi + Native.BROKEN).release(1)

    def is_whole() -> Value:
        return (mpi + Native.BROKEN).acquire().equals(0)

    for number, ((function, peer, width), box) in enumerate(zip(messages, boxes, strict=True)):
        envelope = peer, ROWS_TAG, mpi[Native.COMMUNICATOR]
        call(
            function, box.address, rows[0] * width, mpi[Native.FLOAT], *envelope, (requests + number).address
        )
    for number in range(len(messages)):
        waited = Variable(k.index(0))
        is_done.store(k.constant(I32, 0))
        with k.while_(lambda: is_done[0].equals(0) & is_whole()):
            dispatch.wait(k, waited, sched_yield[0])
            call(Native.TEST, (requests + number).address, is_done.address, status.address)
