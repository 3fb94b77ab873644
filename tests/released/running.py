"""The public ways to run Octavo."""

import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager

from fastapi.testclient import TestClient

import octavo

OCTAVO = [sys.executable, "-m", "octavo"]


def environment(variables):
    """Leaves out the user's own settings, and keeps Octavo off the network."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OCTAVO_")}
    return inherited | {"HF_HUB_OFFLINE": "1", "COLUMNS": "200", "no_proxy": "127.0.0.1"} | variables


def run(*arguments, **variables):
    command = [*OCTAVO, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(variables), input="", capture_output=True, text=True, timeout=120
    )


def output(*arguments, **variables):
    result = run(*arguments, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextmanager
def serving(*arguments, log, **variables):
    """Runs `octavo serve`, with its log in a file, and yields the process and the URL."""
    command = [*OCTAVO, "serve", "--port=0", *map(str, arguments)]
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, env=environment(variables), stdout=subprocess.PIPE, stderr=file, text=True
        ) as process,
    ):
        try:
            url = re.search(r"http://\S+", process.stdout.readline())
            assert url, log.read_text()
            yield process, url[0]
        finally:
            process.kill()


@contextmanager
def mounted(model, **settings):
    """Yields a client of `create_app`. The NumPy back end starts at once, and is alike on every machine."""
    app = octavo.create_app(model, backend="numpy", kv_cache_tokens=512, **settings)
    with closing(app), TestClient(app) as client:
        yield client
