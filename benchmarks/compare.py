"""Compares Octavo with llama-server over HTTP, on the same file and the same number of threads.

    python benchmarks/compare.py LLAMA_SERVER MODEL.gguf [--rows prefill decode ...]

Build llama-server natively (-DGGML_NATIVE=ON): packaged builds can be several times slower. The two take
turns at each row, and the one that waits is suspended so that it takes no CPU.
"""

import argparse
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

from servers import free_port

from octavo.server.cli.load_generator import LoadGenerator, Workload
from octavo.server.errors import RequestError

DECODE = "decode_tokens_per_second_per_user"
OUTPUT = "output_tokens_per_second"
INPUT = "input_tokens_per_second"
FIRST_TOKEN = "first_token_ms_median"
# Each row's workload, and the figures that it reports.
ROWS = {
    "prefill": (Workload(1, 512, 1), [INPUT]),
    "decode": (Workload(1, 16, 128), [DECODE]),
    "users": (Workload(16, 64, 64), [OUTPUT]),
    "prefix": (Workload(8, 8, 32, shared_tokens=512), [OUTPUT]),
    "long": (Workload(1, 7680, 64), [FIRST_TOKEN, DECODE]),
}


@contextmanager
def suspended_server(command: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], LoadGenerator]]:
    """Starts a server, warms it up and suspends it. It is killed at the end."""
    port = free_port()
    deadline = time.monotonic() + 300
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while True:
                try:
                    target = LoadGenerator(f"http://127.0.0.1:{port}")
                    target.measure(Workload(1, 32, 8), 1)
                    break
                except RequestError:
                    if process.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"this did not start; run it to see why: {shlex.join(command)}")
                    time.sleep(0.2)
            process.send_signal(signal.SIGSTOP)
            yield process, target
        finally:
            process.kill()


def measure_round(
    process: subprocess.Popen[bytes], target: LoadGenerator, workload: Workload
) -> dict[str, float | None]:
    """Resumes a server for one round of the workload, and suspends it again."""
    process.send_signal(signal.SIGCONT)
    figures = target.measure(workload, 1)
    process.send_signal(signal.SIGSTOP)
    if figures["output_tokens"] != workload.users * workload.output_tokens:
        sys.exit(f"{process.args[0]} cut a reply short, so the round does not compare")
    return figures


def main(peer: str, model: str, threads: int, rounds: int, rows: list[str], peer_flags: str) -> None:
    print(f"{'row':8} {'figure':34} {'Octavo':>8} {'peer':>8} {'ratio':>6}  each round")
    for row in rows:
        workload, names = ROWS[row]
        slot_tokens = workload.shared_tokens + workload.input_tokens + workload.output_tokens + 64
        slots = f"-t {threads} -np {workload.users} -c {workload.users * slot_tokens}"
        commands = [
            [sys.executable, "-m", "octavo", "serve", model, "--threads", str(threads)],
            [peer, "-m", model, *shlex.split(f"{slots} {peer_flags}")],
        ]
        results = [[], []]  # the figures of each round, for Octavo and for the peer
        with ExitStack() as stack:
            servers = [stack.enter_context(suspended_server(command)) for command in commands]
            for number in range(rounds):
                for side in (1, 0) if number % 2 else (0, 1):  # each goes first in turn
                    results[side].append(measure_round(*servers[side], workload))
        for name in names:
            ours, theirs = ([figures[name] for figures in side] for side in results)
            # For a latency, less is faster.
            ratios = [b / a if name == FIRST_TOKEN else a / b for a, b in zip(ours, theirs, strict=True)]
            each_round = " ".join(f"{ratio:.2f}" for ratio in ratios)
            medians = f"{median(ours):8.1f} {median(theirs):8.1f} {median(ratios):6.2f}"
            print(f"{row:8} {name:34} {medians}  {each_round}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer")
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peer-flags", default="-fa on")
    main(**vars(parser.parse_args()))
