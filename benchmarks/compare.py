"""Octavo against llama-server over HTTP, on the same file and threads.

    python benchmarks/compare.py LLAMA_SERVER MODEL.gguf [--rows prefill decode ...]

Build llama-server natively (-DGGML_NATIVE=ON): packaged builds can be several times slower. The two take
turns at each row, and the one that waits is suspended so that it takes no CPU.
"""

import argparse
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

from octavo.server.cli.load_generator import Target, Workload
from octavo.server.errors import RequestError

DECODE, OUTPUT, INPUT = (
    "decode_tokens_per_second_per_user",
    "output_tokens_per_second",
    "input_tokens_per_second",
)
# Each row's work, and the figures that it is about.
ROWS = {
    "prefill": (Workload(1, 512, 1), [INPUT]),
    "decode": (Workload(1, 16, 128), [DECODE]),
    "users": (Workload(16, 64, 64), [OUTPUT]),
    "prefix": (Workload(8, 8, 32, shared_tokens=512), [OUTPUT]),
    "long": (Workload(1, 4096, 64), ["first_token_ms_median", DECODE]),
}


@contextmanager
def started(command: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], Target]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, deadline = free.getsockname()[1], time.monotonic() + 300
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while True:
                try:
                    target = Target(f"http://127.0.0.1:{port}")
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


def turn(process: subprocess.Popen[bytes], target: Target, workload: Workload) -> dict[str, float | None]:
    process.send_signal(signal.SIGCONT)
    figures = target.measure(workload, 1)
    process.send_signal(signal.SIGSTOP)
    if figures["output_tokens"] != workload.users * workload.output_tokens:
        sys.exit(f"{process.args[0]} cut a reply short, so the round does not compare")
    return figures


def main(peer: str, model: str, threads: int, rounds: int, rows: list[str], peer_flags: str) -> None:
    print(f"{'row':8} {'figure':34} {'Octavo':>8} {'peer':>8} {'times':>6}  each round")
    for row in rows:
        workload, names = ROWS[row]
        context = workload.users * (
            workload.shared_tokens + workload.input_tokens + workload.output_tokens + 64
        )
        slots = f"-t {threads} -np {workload.users} -c {context}"
        commands = [
            [sys.executable, "-m", "octavo", "serve", model, "--threads", str(threads)],
            [peer, "-m", model, *shlex.split(f"{slots} {peer_flags}")],
        ]
        with ExitStack() as stack:
            servers = [stack.enter_context(started(command)) for command in commands]
            orders = [(-1) ** number for number in range(rounds)]  # each goes first in turn
            results = [[turn(*server, workload) for server in servers[::order]][::order] for order in orders]
        for name in names:
            ours, theirs = (median(result[side][name] for result in results) for side in (0, 1))
            ratios = [(a[name] / b[name]) ** (-1 if "_ms_" in name else 1) for a, b in results]
            each = " ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"{row:8} {name:34} {ours:8.1f} {theirs:8.1f} {median(ratios):6.2f}  {each}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer")
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peer-flags", default="-fa on")
    main(**vars(parser.parse_args()))
