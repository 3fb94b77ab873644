"""Measures the time to start and the peak memory, and how time and memory grow with the work.

    python benchmarks/footprint.py MODEL [--growth]

It needs Linux, which records a process's peak. Each workload gets a new server, and so a peak of its own.
"""

import argparse
import re
import time
from pathlib import Path
from statistics import median

from servers import serving

from octavo.model.loader import load_model
from octavo.model.plan.batch import PAGE_SIZE, pages_for
from octavo.server.cli.load_generator import LoadGenerator, Workload

DEFAULT_WORKLOAD = Workload(1, 256, 16)
GROWTH = [Workload(6, 32, 32), Workload(60, 32, 32), Workload(1, 400, 16), Workload(1, 4000, 16)]


def measure(model: str, workload: Workload) -> tuple[float, float, int]:
    """Returns the seconds until the server answers, the seconds for the work, and the peak resident bytes."""
    started = time.perf_counter()
    with serving(model) as (server, url):
        target = LoadGenerator(url)
        ready = time.perf_counter() - started
        seconds = target.measure(workload, 1)["seconds"]
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())
        return ready, seconds, 1024 * int(peak[1])


def main(model: str, growth: bool) -> None:
    plan = load_model(model).plan
    weight_bytes = sum(tensor.nbytes for tensor in plan.resident_tensors())
    start_times = []
    for work in GROWTH if growth else [DEFAULT_WORKLOAD] * 3:
        ready, seconds, peak = measure(model, work)
        start_times.append(ready)
        pages = work.users * pages_for(work.input_tokens + work.output_tokens)
        kv_bytes = pages * PAGE_SIZE * plan.kv_bytes_per_token
        print(
            f"{work.users} users, {work.input_tokens} tokens in: {seconds:.1f} s, peak {peak / 1e6:.0f} MB, "
            f"of which {(peak - weight_bytes - kv_bytes) / 1e6:.0f} MB is neither weights nor KV pages"
        )
    print(f"ready in {median(start_times):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--growth", action="store_true", help="ten times the users, and ten times the prompt")
    main(**vars(parser.parse_args()))
