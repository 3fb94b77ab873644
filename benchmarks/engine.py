"""Measures tokens a second through the scheduler, back end, greedy sampler and detokenizer, with no HTTP.

    python benchmarks/engine.py MODEL [--threads N] [--against COMMAND]

COMMAND is another engine. It gets MODEL and the threads as arguments, and prints the same three lines as
this script does alone. The two then take turns, each in a new process, and the median ratios are printed.
"""

import argparse
import re
import shlex
import subprocess
import sys
import time
from contextlib import closing
from statistics import median

import numpy as np

from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.core import Engine
from octavo.server.engine.request import Request
from octavo.server.runtime.startup import start_runtime
from octavo.server.settings import EngineSettings

RANDOM = np.random.default_rng(0)


def time_request(engine: Engine, prompts: list[list[int]], max_tokens: int, untimed_steps: int = 0) -> float:
    """Runs one request to its end, and returns the seconds that it took after the untimed steps."""
    engine.add(Request(prompts, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)))
    for _ in range(untimed_steps):
        engine.step()
    started = time.perf_counter()
    while engine.busy:
        engine.step()
    return time.perf_counter() - started


def prefill_rate(engine: Engine, tokens: int) -> float:
    prompts = RANDOM.integers(100, 30000, (1, tokens)).tolist()
    return tokens / time_request(engine, prompts, max_tokens=1)


def decode_rate(engine: Engine, sequences: int, depth: int, steps: int) -> float:
    prompts = RANDOM.integers(100, 30000, (sequences, depth)).tolist()
    time_request(engine, prompts, max_tokens=0)  # caches the prompts, so that all sequences decode together
    return sequences * steps / time_request(engine, prompts, max_tokens=steps + 1, untimed_steps=1)


def measure(model: str, threads: int) -> None:
    with closing(start_runtime(model, EngineSettings(threads=threads))) as runtime:
        work = {
            "prefill 512": lambda: prefill_rate(runtime.engine, 512),
            "decode x1": lambda: decode_rate(runtime.engine, 1, depth=1, steps=64),
            "decode x16": lambda: decode_rate(runtime.engine, 16, depth=129, steps=16),
        }
        for name, run in work.items():
            print(f"{name}: {median(run() for _ in range(3)):.1f} tok/s")


def rates_of(command: list[str]) -> dict[str, float]:
    """Runs a command, and reads the rates that it prints."""
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: float(rate) for name, rate in re.findall(r"^(.+): +([0-9.]+) tok/s$", output, re.MULTILINE)}


def compare(model: str, threads: int, other: str, rounds: int) -> None:
    commands = (
        [sys.executable, __file__, model, f"--threads={threads}"],
        [*shlex.split(other), model, str(threads)],
    )
    results = [[rates_of(command) for command in commands] for _ in range(rounds)]
    print(f"{'':12} {'Octavo':>8} {'other':>8} {'ratio':>6}")
    for name in results[0][0]:
        ours, theirs = (median(result[side][name] for result in results) for side in (0, 1))
        print(f"{name:12} {ours:8.1f} {theirs:8.1f} {median(a[name] / b[name] for a, b in results):6.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--against", metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.against:
        compare(arguments.model, arguments.threads, arguments.against, arguments.rounds)
    else:
        measure(arguments.model, arguments.threads)
