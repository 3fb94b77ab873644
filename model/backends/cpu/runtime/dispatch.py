"""The native loop that runs a program's phases, and shares their jobs among threads by work stealing.

The calling thread is the leader. It splits each phase's jobs into one queue for each thread, works, and goes
on when all are done. A thread takes jobs from the front of its own queue, which keeps its reads sequential,
and then steals from the back of the others'. There is no barrier. Nobody waits for a thread, only for a job
that was begun: a worker that is asleep, or has lost its core to the event loop, just gets less of the work.

If every thread read every queue in every phase, the traffic between cores would grow with their square. So a
thread steals only from its neighbours, unless the phase drags on.
"""

import ctypes
import time

from octavo.model.backends.cpu.isa.spin_wait import SPINS, spin_wait
from octavo.model.backends.cpu.llvm.emit import Function, Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import I1, I64, Module

# A phase in the program's table, in 64-bit words. Each of its calls is a kernel's address and its arguments'.
CALLS, CALL_COUNT, COUNT, PER_SLICE, JOBS_PER_SLICE, PHASE_WORDS = range(6)

# The shared state: 64-bit words, each with cache lines to itself.
WORD_SPACING = 16
STEPPING = 0  # 1 while a step is under way or about to be
UNFINISHED = WORD_SPACING  # jobs of the current phase
TABLE = 2 * WORD_SPACING  # the address of the step's table, since several programs may take turns
THREADS = TABLE + 1  # how many there are, which never changes
QUEUES = 3 * WORD_SPACING  # one for each thread

# A queue is a range of jobs in one word, phase << 48 | end << 24 | next, changed only by compare-and-swap.
# The word says all about its jobs, so a claim is valid however long ago the thread last looked.
_JOB_BITS = 24
_JOB_MASK = (1 << _JOB_BITS) - 1
MAX_PHASES = 1 << 15

_NEIGHBOURS = 2  # after this many empty queues in a row, a thread stops looking
_PATIENCE = 128  # turns of waiting, after which a thread looks in all the queues
_AWAKE_NANOSECONDS = 3_000_000  # longer than the usual wait between steps; after that a worker goes to sleep
_CLOCK_GETTIME = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0  # its address


def emit_dispatch(module: Module) -> None:
    """Defines `lead` and `lead_jobs` for the calling thread, and `worker_loop` for the others."""
    run_jobs = _emit_run_jobs(module)
    _emit_lead(module, run_jobs)
    _emit_lead_jobs(module, run_jobs)
    _emit_worker_loop(module, run_jobs)


def _emit_lead(module: Module, run_jobs: Function) -> None:
    """Defines `lead(state, table, num_phases)`, which runs one step."""
    f = Function(module, "lead", 3)
    state, table = (Pointer(address, I64) for address in f.parameters[:2])
    num_phases = f.parameters[2]
    (state + TABLE).store_release(f.parameters[1])
    with f.loop(0, num_phases) as number:
        phase = table + number * PHASE_WORDS
        slices = (Pointer(phase[COUNT], I64)[0] + phase[PER_SLICE] - 1) // phase[PER_SLICE]
        _run_phase(f, run_jobs, number, f.index(0), slices * phase[JOBS_PER_SLICE])
    f.finish()


def _emit_lead_jobs(module: Module, run_jobs: Function) -> None:
    """Defines `lead_jobs(state, table, phase, first_job, jobs)`, which runs a part of one phase."""
    f = Function(module, "lead_jobs", 5)
    (Pointer(f.parameters[0], I64) + TABLE).store_release(f.parameters[1])
    _run_phase(f, run_jobs, *f.parameters[2:])
    f.finish()


def _run_phase(f: Function, run_jobs: Function, number: Value, first_job: Value, jobs: Value) -> None:
    """Shares some jobs of a phase among the threads, and waits until they are done."""
    state, table = (Pointer(address, I64) for address in f.parameters[:2])
    threads = state[THREADS]
    with f.if_(jobs.equals(1)):
        _run_job(f, table + number * PHASE_WORDS, first_job)
    with f.if_(jobs > 1):
        (state + UNFINISHED).store_release(jobs)
        takers = jobs.min(threads)  # the other threads' queues stay empty, and their caches undisturbed
        with f.loop(0, takers) as thread:
            first, end = (first_job + (jobs * t + takers - 1) // takers for t in (thread, thread + 1))
            _queue(state, thread).store_release((number << _JOB_BITS | end) << _JOB_BITS | first)
        f.call(run_jobs, state.address, 0, _NEIGHBOURS)
        turns = Variable(f.index(0))
        with f.while_(lambda: (state + UNFINISHED).load_acquire() > 0):
            spin_wait(f, turns)
            with f.if_(turns.get().equals(_PATIENCE)):  # after this, no job is left unclaimed
                f.call(run_jobs, state.address, 0, threads)


def _emit_worker_loop(module: Module, run_jobs: Function) -> None:
    """Defines `worker_loop(state, thread)`, which runs jobs as they appear in the thread's queue.

    It returns when none has come for a while, but never while the word STEPPING is set.
    """
    f = Function(module, "worker_loop", 2)
    state = Pointer(f.parameters[0], I64)
    thread = f.parameters[1]
    turns = Variable(f.index(0))
    bedtime = Variable(f.index(0))
    is_awake = Variable(f.constant(I1, 1))
    with f.while_(is_awake.get):
        spin_wait(f, turns)
        with f.if_((turns.get() % SPINS).equals(0)):
            now = _nanoseconds(f)
            bedtime.set((now + _AWAKE_NANOSECONDS).where(turns.get().equals(SPINS), bedtime.get()))
            is_awake.set((now < bedtime.get()) | ((state + STEPPING).load_acquire() > 0))
        with f.if_(turns.get().equals(_PATIENCE)), f.if_((state + UNFINISHED).load_acquire() > 0):
            f.call(run_jobs, state.address, thread, state[THREADS])
        with f.if_(_has_jobs(_queue(state, thread).load_acquire())):
            f.call(run_jobs, state.address, thread, _NEIGHBOURS)
            turns.set(0)
            is_awake.set(1)
    f.finish()


def _emit_run_jobs(module: Module) -> Function:
    """Defines `run_jobs(state, thread, reach)`, which empties the thread's queue, and then those after it.

    It stops when `reach` of those in a row have given it nothing.
    """
    f = Function(module, "run_jobs", 3)
    state = Pointer(f.parameters[0], I64)
    thread, reach = f.parameters[1:]
    threads = state[THREADS]
    distance = Variable(f.index(0))
    furthest = Variable(reach)
    with f.while_(lambda: distance.get() <= furthest.get().min(threads - 1)):
        queue = _queue(state, (thread + distance.get()) % threads)
        is_own = distance.get().equals(0)
        last_seen = Variable(queue.load_acquire())
        done = Variable(f.index(0))
        with f.while_(lambda: _has_jobs(last_seen.get())):
            word = last_seen.get()
            claimed = (word + 1).where(is_own, word - (1 << _JOB_BITS))  # next + 1, or else end - 1
            with f.if_(queue.compare_and_swap(word, claimed)):
                job = _next_job(word).where(is_own, _end_job(word) - 1)
                # Read only now, since a step cannot end, nor another begin, while this job is claimed.
                table = Pointer((state + TABLE).load_acquire(), I64)
                _run_job(f, table + (word >> 2 * _JOB_BITS) * PHASE_WORDS, job)
                done.set(done.get() + 1)
            last_seen.set(queue.load_acquire())
        with f.if_(done.get() > 0):  # they are all of one phase, which cannot end before they are reported
            (state + UNFINISHED).atomic_subtract(done.get())
            furthest.set(distance.get() + reach)
        distance.set(distance.get() + 1)
    f.finish()
    return f


def _nanoseconds(f: Function) -> Value:
    timespec = f.scratch(I64, 2)
    f.call(_CLOCK_GETTIME, time.CLOCK_MONOTONIC, timespec.address)
    return timespec[0] * 10**9 + timespec[1]


def _queue(state: Pointer, thread: Value) -> Pointer:
    return state + QUEUES + thread * WORD_SPACING


def _next_job(word: Value) -> Value:
    return word & _JOB_MASK


def _end_job(word: Value) -> Value:
    return word >> _JOB_BITS & _JOB_MASK


def _has_jobs(word: Value) -> Value:
    return _next_job(word) < _end_job(word)


def _run_job(f: Function, phase: Pointer, job: Value) -> None:
    """Calls each of the phase's kernels in turn, as `kernel(arguments, job)`."""
    calls = Pointer(phase[CALLS], I64)
    with f.loop(0, phase[CALL_COUNT]) as call:
        f.call(calls[call * 2], calls[call * 2 + 1], job)
