"""Starts `octavo serve` on loopback for the other scripts."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def serving(
    model: str, *flags: str, prefix: tuple[str, ...] = ()
) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Starts a server, yields its process and its URL, and kills it at the end.

    `prefix` is a command that the server runs under, such as `taskset`.
    """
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


def free_port() -> int:
    """Finds a loopback port for a program that cannot pick its own and report it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
