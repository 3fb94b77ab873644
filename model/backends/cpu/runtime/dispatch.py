"""The native loop that runs a program's phases and shares their jobs among threads.

The calling thread leads. It deals each phase's jobs into one range for each thread, works, and goes on when
all are done. A thread takes jobs from the front of its own range, which keeps its reads sequential, and then
from the back of the others'. Nobody waits for a thread, only for a job that was begun: a helper that is
asleep, or has lost its core to the event loop, just gets less of the work.
"""

import ctypes
import platform

from octavo.model.backends.cpu.llvm.emit import Function, Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import I32, I64, VOID, Module

# A phase in the program's table, in 64-bit words. Each of its calls is a kernel's address and its arguments'.
CALLS, CALL_COUNT, COUNT, PER_SLICE, JOBS_PER_SLICE, PHASE_WORDS = range(6)

# The shared state: 64-bit words, each with cache lines to itself. One range for each thread comes last.
WORD_SPACING = 16
STEPPING, UNFINISHED, RANGES = (WORD_SPACING * i for i in range(3))

# A range is one word, phase << 48 | end << 24 | next, changed only by compare-and-swap. The word says all
# about its jobs, so a claim is valid however long ago the thread last looked.
_JOB_BITS = 24
_JOB_MASK = (1 << _JOB_BITS) - 1
MAX_PHASES = 1 << 15

SCHED_YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
_SPINS = 400  # some microseconds, the usual wait within a step; after that a thread yields its core
_YIELDS = 4000  # some milliseconds, the usual wait between steps; after that a helper goes to sleep


def emit_dispatch(module: Module, threads: int) -> None:
    """Defines `lead(state, table, phases)`, which runs a step, and `assist(state, table, thread)`.

    While the caller keeps the word STEPPING set, `assist` does not return.
    """
    work = _emit_work(module, threads)
    _emit_lead(module, work, threads)
    _emit_assist(module, work)


def _emit_lead(module: Module, work: Function, threads: int) -> None:
    f = Function(module, "lead", 3)
    state, table = (Pointer(address, I64) for address in f.parameters[:2])
    with f.loop(0, f.parameters[2]) as number:
        phase = table + number * PHASE_WORDS
        slices = (Pointer(phase[COUNT], I64)[0] + phase[PER_SLICE] - 1) // phase[PER_SLICE]
        jobs = slices * phase[JOBS_PER_SLICE]
        with f.when(jobs.equals(1)):
            _run_job(f, phase, f.index(0))
        with f.when(jobs > 1):
            (state + UNFINISHED).release(jobs)
            with f.loop(0, threads) as thread:
                first, end = ((jobs * t + threads - 1) // threads for t in (thread, thread + 1))
                _range(state, thread).release((number << _JOB_BITS | end) << _JOB_BITS | first)
            f.call(work, state.address, table.address, 0)
            waited = Variable(f.index(0))
            with f.while_(lambda: (state + UNFINISHED).acquire() > 0):
                wait(f, waited)
    f.finish()


def _emit_assist(module: Module, work: Function) -> None:
    """Returns when no step has come for a while."""
    f = Function(module, "assist", 3)
    state, thread = Pointer(f.parameters[0], I64), f.parameters[2]
    waited = Variable(f.index(0))
    with f.while_(lambda: (waited.get() < _SPINS + _YIELDS) | ((state + STEPPING).acquire() > 0)):
        wait(f, waited)
        with f.when(_has_jobs(_range(state, thread).acquire())):
            f.call(work, *f.parameters)
            waited.set(0)
    f.finish()


def _emit_work(module: Module, threads: int) -> Function:
    """`work(state, table, thread)` empties the thread's own range, and then each of the others."""
    f = Function(module, "work", 3)
    state, table = (Pointer(address, I64) for address in f.parameters[:2])
    with f.loop(0, threads) as distance:
        cell, own = _range(state, (f.parameters[2] + distance) % threads), distance.equals(0)
        seen, done = Variable(cell.acquire()), Variable(f.index(0))
        with f.while_(lambda: _has_jobs(seen.get())):
            word = seen.get()
            with f.when(cell.compare_and_swap(word, (word + 1).where(own, word - (1 << _JOB_BITS)))):
                job = (word & _JOB_MASK).where(own, (word >> _JOB_BITS & _JOB_MASK) - 1)
                _run_job(f, table + (word >> 2 * _JOB_BITS) * PHASE_WORDS, job)
                done.set(done.get() + 1)
            seen.set(cell.acquire())
        with f.when(done.get() > 0):  # all of one phase, which cannot end before they are reported
            (state + UNFINISHED).atomic_subtract(done.get())
    f.finish()
    return f


def _range(state: Pointer, thread: Value) -> Pointer:
    return state + RANGES + thread * WORD_SPACING


def _has_jobs(word: Value) -> Value:
    return (word & _JOB_MASK) < (word >> _JOB_BITS & _JOB_MASK)


def _run_job(f: Function, phase: Pointer, job: Value) -> None:
    calls = Pointer(phase[CALLS], I64)
    with f.loop(0, phase[CALL_COUNT]) as call:
        f.call(calls[call * 2], calls[call * 2 + 1], job)


def wait(f: Function, waited: Variable, sched_yield: Value | int = SCHED_YIELD) -> None:
    with f.when(waited.get() < _SPINS):
        if platform.machine().lower() in ("x86_64", "amd64"):
            f.intrinsic("llvm.x86.sse2.pause", VOID)
        elif platform.machine().lower() in ("aarch64", "arm64"):
            f.intrinsic("llvm.aarch64.isb", VOID, f.constant(I32, 15))
    with f.when(waited.get() >= _SPINS):
        f.call(sched_yield)
    waited.set(waited.get() + 1)
