"""Compares two ranks of one thread with one process of two, and estimates the speed on more machines.

    python benchmarks/shards.py HuggingFaceTB/SmolLM2-1.7B-Instruct

The servers take turns, and the idle ones sleep. It needs the mpi extra, and the estimate needs a model
with at least 8 KV heads.
"""

import argparse
import time
from contextlib import ExitStack
from statistics import median

import psutil
from compare import DECODE, INPUT, OUTPUT
from servers import serving

from octavo.model.distributed.sharding import Layout, shard_of
from octavo.model.loader import load_model
from octavo.model.plan import Plan
from octavo.model.plan.ops import AllReduce
from octavo.server.cli.load_generator import LoadGenerator, Workload

SERVERS = {
    "one process": (Layout(), ["--threads=2"]),
    "tensor": (Layout(2, 1), ["--threads=1", "--tensor-parallel-size=2"]),
    "pipeline": (Layout(1, 2), ["--threads=1", "--pipeline-parallel-size=2"]),
}
PROMPT_TOKENS = 128
ROWS = {
    "decode": (Workload(1, 8, 32), DECODE),
    "prefill": (Workload(1, PROMPT_TOKENS, 1), INPUT),
    "8 users": (Workload(8, 4, 12), OUTPUT),
}
# Each network's one-way latency in seconds, and its bits a second.
NETWORKS = {
    "10 us, 25 Gb/s": (10e-6, 25e9),
    "50 us, 10 Gb/s": (50e-6, 10e9),
    "200 us, 1 Gb/s": (200e-6, 1e9),
    "2 ms, 0.3 Gb/s": (2e-3, 0.3e9),
}


def weight_bytes(plan: Plan) -> int:
    return sum(tensor.nbytes for tensor in plan.tensors())


def print_footprint(name: str, plan: Plan, pid: int) -> None:
    """Prints each rank's share of the weights and resident memory, and the CPU that all take when idle."""
    layout, _ = SERVERS[name]
    root = psutil.Process(pid)
    ranks = [each for each in (root, *root.children(recursive=True)) if each.name().startswith("python")]
    shares = [
        weight_bytes(shard_of(plan, layout, rank).plan) / weight_bytes(plan) for rank in range(layout.size)
    ]
    before = sum(sum(rank.cpu_times()[:2]) for rank in ranks)
    time.sleep(5)
    idle = (sum(sum(rank.cpu_times()[:2]) for rank in ranks) - before) / 5
    resident = ", ".join(f"{rank.memory_info().rss / 1e6:,.0f}" for rank in ranks)
    print(
        f"{name}: weights {', '.join(f'{s:.1%}' for s in shares)}; {resident} MB; idle {idle:.1%} of a core"
    )


def estimate_step_seconds(
    plan: Plan, layout: Layout, rows: int, unsharded_seconds: float, latency: float, bits_per_second: float
) -> float:
    """Estimates the time of a sharded step, assuming that the work divides as the weights do."""
    seconds_per_byte = 8 / bits_per_second
    hidden_bytes = rows * 4 * plan.hidden.width
    if layout.pipeline > 1:
        return unsharded_seconds + layout.pipeline * (latency + hidden_bytes * seconds_per_byte)
    shard = shard_of(plan, layout, layout.tensor - 1).plan
    other_ranks = layout.tensor - 1
    all_reduces = sum(isinstance(op, AllReduce) for op in shard.ops)
    logits_bytes = 4 * plan.vocab_size * other_ranks / layout.tensor
    computing = unsharded_seconds * weight_bytes(shard) / weight_bytes(plan)
    reducing = all_reduces * (latency + other_ranks * hidden_bytes * seconds_per_byte)
    return computing + reducing + 2 * latency + logits_bytes * seconds_per_byte


def print_estimates(plan: Plan, decode_rate: float, prefill_rate: float) -> None:
    """Prints the table of docs/scaling.md, from the tokens a second of one process."""
    layouts = [Layout(2, 1), Layout(4, 1), Layout(8, 1), Layout(1, 4)]
    steps = [(1, 1 / decode_rate), (PROMPT_TOKENS, PROMPT_TOKENS / prefill_rate)]  # rows and seconds
    print("Estimated speed-up over one machine, decode / prefill, for tensor 2, 4 and 8, and pipeline 4:")
    for name, network in NETWORKS.items():
        cells = []
        for layout in layouts:
            decode, prefill = (
                seconds / estimate_step_seconds(plan, layout, rows, seconds, *network)
                for rows, seconds in steps
            )
            cells.append(f"{decode:.1f}× / {prefill:.1f}×")
        print(f"| {name} | {' | '.join(cells)} |")


def main(model: str, rounds: int) -> None:
    plan = load_model(model).plan
    unsharded_rates = {}
    with ExitStack() as stack:
        started = {name: stack.enter_context(serving(model, *flags)) for name, (_, flags) in SERVERS.items()}
        targets = {name: LoadGenerator(url) for name, (_, url) in started.items()}
        for target in targets.values():
            target.measure(Workload(1, 32, 4), 1)
        for row, (workload, figure) in ROWS.items():
            speeds: dict[str, list[float]] = {name: [] for name in SERVERS}
            for number in range(rounds):
                for name in reversed(SERVERS) if number % 2 else SERVERS:
                    speeds[name].append(targets[name].measure(workload, 1)[figure])
            unsharded_rates[row] = median(speeds["one process"])
            print(f"{row}: one process, {unsharded_rates[row]:.1f} tokens/s")
            for name in list(SERVERS)[1:]:
                ratios = [a / b for a, b in zip(speeds[name], speeds["one process"], strict=True)]
                each_round = " ".join(f"{ratio:.2f}" for ratio in ratios)
                print(f"  {name} {median(ratios):.2f}× ({each_round})", flush=True)
        for name, (process, _) in started.items():
            print_footprint(name, plan, process.pid)
    print_estimates(plan, unsharded_rates["decode"], unsharded_rates["prefill"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
