"""One turn of a busy-wait loop: the CPU's pause instruction, and now and then `sched_yield`."""

import ctypes
import platform
import sys

from octavo.model.backends.cpu.llvm.emit import Function, Value, Variable
from octavo.model.backends.cpu.llvm.ir import I32, VOID

SCHED_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0  # its address
# The turns from one yield to the next. They take some microseconds, the usual wait within a step. On macOS a
# yield can lower the thread's priority for milliseconds, so there they also outlast the wait between steps.
SPINS = 1 << 16 if sys.platform == "darwin" else 1 << 8


def spin_wait(f: Function, turns: Variable, sched_yield: Value | int = SCHED_YIELD) -> None:
    """Emits one turn of waiting, and counts it in `turns`.

    A waiter is seldom in the kernel, so it sees a change at once. It still yields, since the thread that it
    waits for may need its core.
    """
    if platform.machine().lower() in ("x86_64", "amd64"):
        f.intrinsic("llvm.x86.sse2.pause", VOID)
    elif platform.machine().lower() in ("aarch64", "arm64"):
        f.intrinsic("llvm.aarch64.isb", VOID, f.constant(I32, 15))
    turns.set(turns.get() + 1)
    with f.if_((turns.get() % SPINS).equals(0)):
        f.call(sched_yield)
