"""The command, as a user runs it."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys

import httpx
import pytest

OCTAVO = [sys.executable, "-m", "octavo"]


def test_serve_prints_a_curl_line_that_works_and_stops_quietly(tiny_llama, tmp_path):
    variables = os.environ | {"OCTAVO_PORT": "0", "OCTAVO_THREADS": "1", "OCTAVO_QUANTIZATION": "none"}
    command = [*OCTAVO, "serve", tiny_llama, "--quantization=q4_0", "--kv-cache-tokens=160"]
    command += ["--served-model-name=a", "--served-model-name=b"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=variables, **pipes) as process:
        try:
            banner = [process.stdout.readline() for _ in range(8)]
            _, url, _, body = shlex.split(banner[-1])
            reply = httpx.post(url, content=body, trust_env=False, timeout=60)
            process.send_signal(signal.SIGINT)
            _, log = process.communicate(timeout=60)
        finally:
            process.kill()
    assert all(fact in "".join(banner) for fact in ("a, b", "Q4_0", "1 thread", "160 tokens"))
    assert reply.json()["model"] == "a"
    assert 0 < reply.json()["usage"]["completion_tokens"] <= json.loads(body)["max_tokens"]
    assert "Traceback" not in log


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["absent.gguf"], "octavo: absent.gguf: missing"),
        (["MODEL", "--backend=gpu"], "octavo: --backend must be one of cpu, numpy"),
        (["MODEL", "--threads=0"], "octavo: --threads must be from 1"),
        (["MODEL", "--chat-template=absent.jinja"], "octavo: absent.jinja: missing"),
        (["MODEL", "--chat-template={% if %}"], "octavo: --chat-template is not valid Jinja"),
        (["MODEL", "--port=BUSY"], "octavo: cannot listen on '127.0.0.1' port"),
    ],
)
def test_a_failure_to_start_is_one_line(tiny_llama, arguments, line):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = str(busy.getsockname()[1])
        arguments = [each.replace("BUSY", port).replace("MODEL", str(tiny_llama)) for each in arguments]
        result = subprocess.run(
            [*OCTAVO, "serve", "--port=0", *arguments], capture_output=True, text=True, timeout=60
        )
    assert result.returncode == 1
    assert result.stderr.startswith(line)
    assert result.stderr.count("\n") == 1


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "octavo", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "OCTAVO_PORT" in result.stdout
    assert not [name for name in ("numpy", "fastapi", "llvmlite", "tokenizers") if name in result.stderr]
