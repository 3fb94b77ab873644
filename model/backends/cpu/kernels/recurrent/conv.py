"""The causal depthwise convolution."""

from octavo.model.backends.cpu.kernels.kernel import ByteArray, F32Array, I32Array, Kernel
from octavo.model.backends.cpu.kernels.recurrent.runs import each_run
from octavo.model.backends.cpu.kernels.rowwise import activate

JOB_COLUMNS = 256
_PREFETCH_ROWS = 4  # a job's pieces of the rows lie too far apart for the CPU to foresee


def causal_conv(
    k: Kernel,
    out: F32Array,
    x: F32Array,
    weights: F32Array,
    bias: F32Array | None,
    states: ByteArray,
    runs: I32Array,
    first_runs: I32Array,
    *,
    width: int,
    taps: int,
    silu: bool,
) -> None:
    """Sums each column's latest inputs times their weights, from the oldest on.

    Shapes: out and x [rows, width]; bias [width]; weights, for each job [taps, its columns]; a state, for
        each job [taps - 1, its columns], with the oldest input first.
    Job: JOB_COLUMNS columns of one chunk.
    Loops: runs, rows, vectors, taps.
    """
    jobs_per_chunk = -(-width // JOB_COLUMNS)
    chunk = k.job // jobs_per_chunk
    start = k.job % jobs_per_chunk * JOB_COLUMNS
    job_weights = weights + start * taps

    def convolve(columns: int) -> None:
        with (
            each_run(k, states, runs, first_runs, chunk, start * (taps - 1), columns * (taps - 1)) as run,
            k.loop(run.first, run.stop) as row,
        ):
            for at, count in k.vectors(columns):
                (x.row(row + _PREFETCH_ROWS) + start + at).prefetch()
                (out.row(row + _PREFETCH_ROWS) + start + at).prefetch()
                history = [run.state + at + tap * columns for tap in range(taps - 1)]
                window = [k.load(source, count) for source in (*history, x.row(row) + start + at)]
                total = k.load(bias + start + at, count) if bias else k.floats(0)
                for tap, value in enumerate(window):
                    total = k.multiply_add(value, k.load(job_weights + at + tap * columns, count), total)
                k.store(out.row(row) + start + at, activate(k, "silu", total) if silu else total, count)
                for target, value in zip(history, window[1:], strict=True):
                    k.store(target, value, count)

    whole_columns = width - width % JOB_COLUMNS
    if whole_columns:
        with k.if_(start < whole_columns):
            convolve(JOB_COLUMNS)
    if whole_columns < width:
        with k.if_(start.equals(whole_columns)):
            convolve(width - whole_columns)
