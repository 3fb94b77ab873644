"""Starts `octavo serve` on loopback for the other scripts."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def serving(
    model: str, *flags: str, prefix: tuple[str, ...] = ()
) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """The process and its URL. It is killed at the end."""
    command = [
        *prefix,
        sys.executable,
        "-m",
        "octavo",
        "serve",
        model,
        "--port=0",
        "--log-level=warning",
        *flags,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (line := process.stdout.readline()):
                sys.exit("the server did not start")
            yield process, line.split()[-1]
        finally:
            process.kill()
