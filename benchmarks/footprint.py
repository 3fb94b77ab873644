"""Time to start, peak memory, and how both time and memory grow with the work.

    python benchmarks/footprint.py MODEL [--growth]

It needs Linux, for the peak. Each workload gets a new server, so that no peak is another's.
"""

import argparse
import re
import time
from pathlib import Path
from statistics import median

from servers import serving

from octavo.model.loader import load_model
from octavo.model.plan.batch import PAGE_SIZE, pages_for
from octavo.server.cli.load_generator import Target, Workload

USUAL = Workload(1, 256, 16)
GROWTH = [Workload(6, 32, 32), Workload(60, 32, 32), Workload(1, 400, 16), Workload(1, 4000, 16)]


def run(model: str, workload: Workload) -> tuple[float, float, int]:
    """The seconds until the first answer and for the work, and the peak resident bytes."""
    started = time.perf_counter()
    with serving(model) as (server, url):
        target = Target(url)
        ready, seconds = time.perf_counter() - started, target.measure(workload, 1)["seconds"]
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())
        return ready, seconds, 1024 * int(peak[1])


def main(model: str, growth: bool) -> None:
    plan, starts = load_model(model).plan, []
    weights = sum(tensor.nbytes for tensor in plan.tensors())
    for work in GROWTH if growth else [USUAL] * 3:
        ready, seconds, peak = run(model, work)
        starts.append(ready)
        kv = (
            work.users
            * pages_for(work.input_tokens + work.output_tokens)
            * PAGE_SIZE
            * plan.kv_bytes_per_token
        )
        print(
            f"{work.users} users, {work.input_tokens} tokens in: {seconds:.1f} s, peak {peak / 1e6:.0f} MB, "
            f"of which {(peak - weights - kv) / 1e6:.0f} MB is neither weights nor KV pages"
        )
    print(f"ready in {median(starts):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--growth", action="store_true", help="ten times the users, and ten times the prompt")
    main(**vars(parser.parse_args()))
