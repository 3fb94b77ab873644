"""Measures a server when it is idle, beside a long prompt, short of cores, and after a crash.

    python benchmarks/resilience.py MODEL [--checks idle gap threads restart]

It needs Linux.
"""

import argparse
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

import httpx
import psutil
from servers import serving

from octavo.server.cli.load_generator import LoadGenerator, Workload


def complete(url: str, prompt: list[int], **fields: object) -> tuple[float, dict]:
    """Sends one completion request, and returns its seconds and its reply."""
    body = {"prompt": prompt, "max_tokens": 1, **fields}
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=600, trust_env=False)
    return reply.elapsed.total_seconds(), reply.raise_for_status().json()


def long_prompt() -> list[int]:
    return random.choices(range(100, 30000), k=2000)


def idle(model: str) -> None:
    """Measures the CPU that a server takes with no requests."""
    with serving(model) as (process, url):
        complete(url, [100], max_tokens=8)
        time.sleep(1)
        print(f"idle: {psutil.Process(process.pid).cpu_percent(15):.2f}% of a core")


def gap(model: str) -> None:
    """Measures the gaps in a stream, and the latency of /health, while a long prompt is prefilled."""
    with (
        serving(model) as (_, url),
        httpx.Client(base_url=url, trust_env=False) as http,
        ThreadPoolExecutor() as pool,
    ):

        def poll_health() -> list[float]:
            waits = []
            while not prefill.done():
                waits.append(http.get("/health").raise_for_status().elapsed.total_seconds())
                time.sleep(0.1)
            return waits

        body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 0}
        with http.stream("POST", "/v1/completions", json=body) as stream:
            lines = filter(None, stream.iter_lines())
            next(lines)
            prefill = pool.submit(complete, url, long_prompt())
            waits = pool.submit(poll_health)
            arrivals = []
            while not prefill.done():
                arrivals.append(time.perf_counter())
                next(lines)
        gaps = [later - earlier for earlier, later in pairwise([*arrivals, time.perf_counter()])]
        print(
            f"gap: beside a prompt that took {prefill.result()[0]:.1f} s, a stream's gaps were "
            f"{median(gaps) * 1e3:.0f} ms at the median and {max(gaps) * 1e3:.0f} ms at worst, "
            f"and /health took {max(waits.result()) * 1e3:.0f} ms at worst"
        )


def threads(model: str) -> None:
    """Compares four threads with one, when the server has only one core."""
    one_core = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))))
    with (
        serving(model, "--threads=1", prefix=one_core) as (_, one),
        serving(model, "--threads=4", prefix=one_core) as (_, four),
    ):
        for name, work in {"prefill": Workload(1, 256, 1), "decode": Workload(1, 4, 64)}.items():
            rounds = [
                [LoadGenerator(url).measure(work, 1)["seconds"] for url in (one, four)] for _ in range(3)
            ]
            slowdown = median(with_four / with_one for with_one, with_four in rounds)
            print(f"threads: on one core, {name} takes {slowdown:.2f}× as long with four threads as with one")


def restart(model: str) -> None:
    """Kills a server while it writes a KV page to disk, and checks what the next server reads back."""
    prompt = long_prompt()
    sampled = {"max_tokens": 16, "seed": 1, "logprobs": 5}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        with serving(model, f"--kv-cache-dir={folder}") as (process, url):
            cold, _ = complete(url, prompt)
            _, before = complete(url, prompt, **sampled)
            time.sleep(1)
            other = pool.submit(complete, url, long_prompt())
            while not (other.done() or any(n.endswith(".tmp") for n in os.listdir(f"{folder}/pages"))):  # noqa: PTH208
                pass
            process.kill()
        unfinished = len(list(Path(folder).glob("pages/*.tmp")))
        with serving(model, f"--kv-cache-dir={folder}") as (_, url):
            warm, first = complete(url, prompt)
            _, after = complete(url, prompt, **sampled)
    print(
        f"restart: killed with {unfinished} page half written; the first token took {cold:.2f} s cold and "
        f"{warm:.2f} s from disk, {cold / warm:.0f}× sooner, "
        f"with {first['usage']['prompt_tokens_details']}; "
        f"same text and log-probabilities: {before['choices'] == after['choices']}"
    )


if __name__ == "__main__":
    checks = {check.__name__: check for check in (idle, gap, threads, restart)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    arguments = parser.parse_args()
    for name in arguments.checks:
        checks[name](arguments.model)
