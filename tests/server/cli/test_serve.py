"""The command, as a user runs it."""

import json
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.support import tiny
from tests.support.servers import has_ipv6
from tests.support.terminal import OCTAVO


@contextmanager
def started(*arguments, ulimit=None, **variables):
    """The process and its banner."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"OCTAVO_PORT": "0", **variables}
    shell = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh"] if ulimit else []
    with subprocess.Popen([*shell, *OCTAVO, "serve", *arguments], env=environment, **pipes) as process:
        try:
            banner = []
            for line in process.stdout:
                banner.append(line)
                if line.startswith("  curl "):
                    break
            yield process, banner
        finally:
            process.kill()


def test_serve_prints_a_curl_line_that_works_and_stops_quietly(tiny_llama):
    flags = ["--quantization=q4_0", "--kv-cache-tokens=160", "--served-model-name=a", "--served-model-name=b"]
    with started(tiny_llama, *flags, OCTAVO_THREADS="1", OCTAVO_QUANTIZATION="none") as (process, banner):
        _, url, _, body = shlex.split(banner[-1])
        reply = httpx.post(url, content=body, trust_env=False, timeout=60)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()
    assert all(fact in "".join(banner) for fact in ("a, b", "Q4_0", "1 thread", "160 tokens"))
    assert reply.json()["model"] == "a"
    assert 0 < reply.json()["usage"]["completion_tokens"] <= json.loads(body)["max_tokens"]


@pytest.mark.parametrize(
    ("seconds", "n", "ending"), [(600, 4, '"length"'), (0, 128, "The server has stopped")]
)
def test_sigterm_lets_a_stream_finish_or_tells_it_why_not(tiny_llama, seconds, n, ending):
    body = {"prompt": "a", "max_tokens": 250, "n": n, "ignore_eos": True, "stream": True}
    with started(tiny_llama, "--backend=numpy", "--max-num-seqs=1", f"--drain-seconds={seconds}") as (
        process,
        banner,
    ):
        with httpx.stream(
            "POST", f"{banner[0].split()[-1]}/v1/completions", json=body, trust_env=False, timeout=60
        ) as reply:
            lines = filter(None, reply.iter_lines())
            next(lines)
            process.terminate()
            *_, last, done = lines
        assert process.wait(60) == 0
    assert ending in last
    assert done == "data: [DONE]"


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["absent.gguf"], "octavo: absent.gguf: missing"),
        (["-m", "absent.gguf"], "octavo: absent.gguf: missing"),
        (["absent.gguf", "--model=absent.gguf"], "octavo: absent.gguf: missing"),
        (["a.gguf", "--model=b.gguf"], "octavo: give one model: the argument is 'a.gguf', but --model is 'b"),
        (["MODEL", "--backend=gpu"], "octavo: --backend must be one of cpu, numpy"),
        (["MODEL", "MODEL"], "octavo: each model needs a name of its own"),
        (["MODEL", "--on-demand", "--tensor-parallel-size=2"], "octavo: shards serve one model"),
        (["--models-dir=absent"], "octavo: --models-dir must be a folder"),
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


def test_the_model_flag_wins_over_the_variable_and_localhost_is_both_loopbacks(tiny_llama):
    flags = [f"--model={tiny_llama}", "--host=localhost", "--backend=numpy"]
    with started(*flags, OCTAVO_MODEL="absent.gguf") as (_, banner):
        port = httpx.URL(banner[0].split()[-1]).port
        for host in ["127.0.0.1", "[::1]"] if has_ipv6() else ["127.0.0.1"]:
            reply = httpx.get(f"http://{host}:{port}/v1/models", trust_env=False, timeout=60)
            assert reply.json()["data"][0]["id"] == tiny_llama.name


def test_running_out_of_file_descriptors_is_logged_once(tiny_llama):
    with started(tiny_llama, "--backend=numpy", ulimit="-n 64") as (process, banner):
        url = httpx.URL(banner[0].split()[-1])
        httpx.get(url.join("/health"), trust_env=False, timeout=60)
        with ExitStack() as stack:
            for _ in range(80):
                stack.enter_context(socket.create_connection((url.host, url.port), timeout=60))
            assert select.select([process.stderr], [], [], 60)[0]
            time.sleep(0.5)  # the server checks several times more
            process.terminate()
            assert process.wait(60) == 0
        (line,) = process.stderr
    assert "WARNING Out of file descriptors" in line
    assert "the limit on files is 64" in line


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_the_kv_cache_fits_a_limit_on_address_space(tiny_llama, tmp_path):
    """With no limit, this model gets a cache of 4 GiB, or a quarter of the free memory."""
    model = shutil.copytree(tiny_llama, tmp_path / "long")
    tiny.edit_json(model / "config.json", max_position_embeddings=2**16)
    limit = 4 * 2**20 + 80 * 2**10 * os.cpu_count()  # in KiB, with room for each core's threads
    flags = ["--max-num-seqs=256", "--threads=1"]
    with started(model, *flags, ulimit=f"-v {limit}", OPENBLAS_NUM_THREADS="1") as (process, banner):
        assert banner[0], process.stderr.read()
        url = banner[0].split()[-1]
        reply = httpx.post(f"{url}/v1/completions", json={"prompt": "a"}, trust_env=False, timeout=60)
    assert reply.status_code == 200


def test_a_key_from_the_environment_and_a_json_log(tiny_llama):
    with started(tiny_llama, "--backend=numpy", "--log-format=json", OCTAVO_API_KEY="old new") as (
        process,
        banner,
    ):
        _, url, _, header, _, body = shlex.split(banner[-1].replace("$OCTAVO_API_KEY", "new"))
        for headers in ([], [tuple(header.split(": "))]):
            httpx.post(url, content=body, headers=headers, trust_env=False, timeout=60)
        process.terminate()
        assert process.wait(60) == 0
        lines = [json.loads(line) for line in process.stderr]
    assert [line["status"] for line in lines if line["message"] == "request"] == [401, 200]


def test_an_empty_key_in_the_environment_is_refused(tiny_llama):
    with started(tiny_llama, OCTAVO_API_KEY=" ") as (process, _):
        assert process.wait(60) == 1
        assert "OCTAVO_API_KEY is set but empty" in process.stderr.read()


def test_a_second_signal_exits_at_once(tiny_llama):
    body = {"prompt": "a", "max_tokens": 250, "n": 128, "ignore_eos": True, "stream": True}
    with started(tiny_llama, "--backend=numpy", "--max-num-seqs=1", "--drain-seconds=600") as (
        process,
        banner,
    ):
        url = banner[0].split()[-1]
        with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False, timeout=60):
            process.terminate()
            assert "Signal again" in process.stderr.readline()
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM


def test_bench(server):
    def bench(*flags):
        command = [*OCTAVO, "bench", server.url, "--users=3", "--input-tokens=5", "--output-tokens=9", *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    figures = json.loads(bench("--json").stdout)
    assert (figures["requests"], figures["output_tokens"]) == (9, 81)
    assert "inter token ms p99" in bench().stdout
    refused = bench("--shared-tokens=999")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "maximum context length" in refused.stderr


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "octavo", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "OCTAVO_PORT" in result.stdout
    assert not [
        name for name in ("numpy", "fastapi", "llvmlite", "tokenizers", "pydantic") if name in result.stderr
    ]


def test_several_models_are_in_the_banner_whose_curl_line_works(tiny_llama, tmp_path):
    embedder = tiny.write_model(tmp_path / "an embedder", "bert")
    with started(embedder, tiny_llama, "--backend=numpy", "--idle-seconds=0") as (process, banner):
        _, url, _, body = shlex.split(banner[-1])
        assert ["Unloaded" in process.stderr.readline() for _ in range(2)] == [True, True]
        assert httpx.post(url, content=body, trust_env=False, timeout=60).json()["model"] == "an embedder"
    assert [line.split(maxsplit=1)[1] for line in banner if "Model" in line] == ["an embedder\n", "tiny\n"]
    with started("--backend=numpy", OCTAVO_MODEL=str(embedder)) as (_, banner):  # one path, space and all
        assert banner[1].endswith(" an embedder\n")
