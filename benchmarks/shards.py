"""Two ranks of one thread against one process of two, and an estimate for more machines.

    python benchmarks/shards.py HuggingFaceTB/SmolLM2-1.7B-Instruct

The servers take turns, and the idle ones sleep. It needs the mpi extra.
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
from octavo.server.cli.load_generator import Target, Workload

SERVERS = {
    "one process": (Layout(), ["--threads=2"]),
    "tensor": (Layout(2, 1), ["--threads=1", "--tensor-parallel-size=2"]),
    "pipeline": (Layout(1, 2), ["--threads=1", "--pipeline-parallel-size=2"]),
}
PROMPT = 128
ROWS = {
    "decode": (Workload(1, 8, 32), DECODE),
    "prefill": (Workload(1, PROMPT, 1), INPUT),
    "8 users": (Workload(8, 4, 12), OUTPUT),
}
NETWORKS = {"10 us, 25 Gb/s": (10e-6, 25e9), "50 us, 10 Gb/s": (50e-6, 10e9), "200 us, 1 Gb/s": (200e-6, 1e9)}
NETWORKS["2 ms, 0.3 Gb/s"] = 2e-3, 0.3e9


def weight_bytes(plan: Plan) -> int:
    return sum(tensor.nbytes for tensor in plan.tensors())


def describe(name: str, plan: Plan, pid: int) -> None:
    layout, root = SERVERS[name][0], psutil.Process(pid)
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


def estimate(
    plan: Plan, layout: Layout, rows: int, alone: float, latency: float, bits_a_second: float
) -> float:
    """Seconds for a step that takes `alone` on one machine, if work divides as the weights do."""
    shard = shard_of(plan, layout, layout.tensor - 1).plan
    byte, row = 8 / bits_a_second, 4 * plan.hidden.width
    if layout.pipeline > 1:
        return alone + layout.pipeline * (latency + rows * row * byte)
    others, reductions = layout.tensor - 1, sum(isinstance(op, AllReduce) for op in shard.ops)
    logits = 4 * plan.vocab_size * others / layout.tensor
    work = alone * weight_bytes(shard) / weight_bytes(plan)
    return work + reductions * (latency + others * rows * row * byte) + 2 * latency + logits * byte


def main(model: str, rounds: int) -> None:
    plan, alone = load_model(model).plan, {}
    with ExitStack() as stack:
        started = {name: stack.enter_context(serving(model, *flags)) for name, (_, flags) in SERVERS.items()}
        targets = {name: Target(url) for name, (_, url) in started.items()}
        for target in targets.values():
            target.measure(Workload(1, 32, 4), 1)
        for row, (workload, figure) in ROWS.items():
            speeds: dict[str, list[float]] = {name: [] for name in SERVERS}
            for number in range(rounds):
                for name in list(SERVERS)[:: (-1) ** number]:
                    speeds[name].append(targets[name].measure(workload, 1)[figure])
            alone[row] = median(speeds["one process"])
            print(f"{row}: one process, {alone[row]:.1f} tokens/s")
            for name in list(SERVERS)[1:]:
                ratios = [a / b for a, b in zip(speeds[name], speeds["one process"], strict=True)]
                print(
                    f"  {name} {median(ratios):.2f} ({' '.join(f'{ratio:.2f}' for ratio in ratios)})",
                    flush=True,
                )
        for name, (process, _) in started.items():
            describe(name, plan, process.pid)

    layouts = [Layout(2, 1), Layout(4, 1), Layout(8, 1), Layout(1, 4)]
    print("Estimated times one machine, decode / prefill, for tensor 2, 4 and 8, and pipeline 4:")
    steps = [(1, 1 / alone["decode"]), (PROMPT, PROMPT / alone["prefill"])]
    for name, network in NETWORKS.items():
        cells = ([t / estimate(plan, layout, rows, t, *network) for rows, t in steps] for layout in layouts)
        print(f"| {name} | {' | '.join(f'{a:.1f} / {b:.1f}' for a, b in cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
