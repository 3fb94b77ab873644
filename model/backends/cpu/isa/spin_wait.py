"""One turn of a busy-wait loop: first the CPU's pause instruction, and after a while `sched_yield`."""

import ctypes
import platform

from octavo.model.backends.cpu.llvm.emit import Function, Value, Variable
from octavo.model.backends.cpu.llvm.ir import I32, VOID

SCHED_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0  # its address
SPINS = 400  # some microseconds, the usual wait within a step; after that a thread yields its core


def spin_wait(f: Function, turns: Variable, sched_yield: Value | int = SCHED_YIELD) -> None:
    """Emits one turn of waiting, and counts it in `turns`."""
    with f.if_(turns.get() < SPINS):
        if platform.machine().lower() in ("x86_64", "amd64"):
            f.intrinsic("llvm.x86.sse2.pause", VOID)
        elif platform.machine().lower() in ("aarch64", "arm64"):
            f.intrinsic("llvm.aarch64.isb", VOID, f.constant(I32, 15))
    with f.if_(turns.get() >= SPINS):
        f.call(sched_yield)
    turns.set(turns.get() + 1)
