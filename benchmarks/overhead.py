"""Measures Python's share of a decode step, and how the time to sample grows with the vocabulary.

    python benchmarks/overhead.py MODEL [--threads N]

The step is for one user, streamed over HTTP and sampled with top_p. The engine's Python runs between native
calls, and so counts in full. The event loop runs beside them and takes the core of one thread, so it counts
as its CPU time divided by the number of threads.
"""

import argparse
import subprocess
import sys
import threading
import time
import timeit
from contextlib import closing
from itertools import pairwise
from statistics import mean, median
from typing import NamedTuple

import numpy as np

from octavo.model.backends.cpu.isa import supported
from octavo.model.backends.cpu.sampling import CompiledSoftmax
from octavo.server.api.app import build_app
from octavo.server.api.transport.listener import HttpServer
from octavo.server.api.transport.sockets import listen, local_url
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.decoding.sampling.sampler import Sampler
from octavo.server.runtime.registry import Registry
from octavo.server.runtime.startup import start_runtime
from octavo.server.settings import EngineSettings, HttpSettings

LOAD = ["--input-tokens=16", "--output-tokens=128", "--rounds=8"]
RUN = 16  # steps


class NativeCall(NamedTuple):
    started: float
    ended: float
    loop_cpu_seconds: float  # that the event loop had used by the end


def measure_step(model: str, threads: int) -> None:
    settings = HttpSettings()
    calls = []
    with closing(start_runtime(model, EngineSettings(threads=threads))) as runtime:
        compute = runtime.engine.backend._threads
        run = compute.run

        def timed_run(table: int, num_phases: int) -> None:
            started = time.perf_counter()
            run(table, num_phases)
            calls.append(NativeCall(started, time.perf_counter(), time.clock_gettime(loop_clock)))

        compute.run = timed_run
        server = HttpServer(build_app(Registry.of(runtime), settings), settings)
        listener = listen("127.0.0.1", 0)
        loop = threading.Thread(target=server.run, args=([listener],))
        loop.start()
        loop_clock = time.pthread_getcpuclockid(loop.ident)
        bench = [sys.executable, "-m", "octavo", "bench", local_url(listener), *LOAD]
        try:
            subprocess.run(bench, check=True, stdout=subprocess.DEVNULL)
        finally:
            server.should_exit = True
            loop.join()
    # The event loop does not run after every step, so each figure is the mean of a run of steps.
    runs = [calls[first : first + RUN + 1] for first in range(0, len(calls) - RUN, RUN)]
    step = median(run[-1].started - run[0].started for run in runs) / RUN
    engine = median(mean(later.started - earlier.ended for earlier, later in pairwise(run)) for run in runs)
    streaming = median(run[-1].loop_cpu_seconds - run[0].loop_cpu_seconds for run in runs) / RUN
    print(f"a step takes {step * 1e3:.2f} ms")
    print(f"Python in the engine {engine * 1e3:.2f} ms, on the event loop {streaming * 1e3:.2f} ms")
    print(f"Python's share {(engine + streaming / threads) / step:.1%}")
    print(f"with the event loop's in full {(engine + streaming) / step:.1%}")


def measure_sampling(vocab_size: int) -> None:
    logits = np.random.default_rng(0).normal(0, 3, vocab_size).astype(np.float32)
    sampler = Sampler(SamplingParams(top_p=0.95), 0, [0], CompiledSoftmax(vocab_size, supported()[0]))
    seconds = median(timeit.repeat(lambda: sampler.sample(logits.copy()), number=20, repeat=25)) / 20
    print(f"sampling from {vocab_size:,} tokens takes {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    measure_step(**vars(parser.parse_args()))
    for size in (50_000, 150_000):
        measure_sampling(size)
