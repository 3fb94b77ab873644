"""Real ranks over MPI, as a user starts them."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from octavo.model.backends.cpu.isa import supported
from tests.support import tiny
from tests.support.servers import eventually, serving
from tests.support.terminal import OCTAVO, run

pytestmark = pytest.mark.slow

pytest.importorskip("mpi4py", reason="needs the mpi extra")

PROMPTS = [tiny.tokens(length, f"prompt {length}") for length in (70, 33, 5)]
TENSOR = "--tensor-parallel-size=2"
PIPELINE = "--pipeline-parallel-size=2"
MPIEXEC = Path(sys.executable).with_name("mpiexec")


@contextmanager
def sharded(model, *flags, each_rank=()):
    """The launcher, with its `ranks` in order and an `http` client. `each_rank` is a flag of its own."""
    command = [*OCTAVO, "serve", model, "--port=0", "--log-level=warning", *flags]
    if each_rank:
        command = [MPIEXEC, *[word for own in each_rank for word in (":", "-n", "1", *command, own)][1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            banner = launcher.stdout.readline()
            assert "is ready" in banner, launcher.stderr.read()
            ranks = (
                each
                for each in psutil.Process(launcher.pid).children(True)
                if "PMI_RANK" in each.environ() and each.name() != "sh"
            )
            launcher.ranks = sorted(ranks, key=lambda each: each.environ()["PMI_RANK"])
            with httpx.Client(base_url=banner.split()[-1], trust_env=False, timeout=60) as launcher.http:
                yield launcher
        finally:
            launcher.kill()
            for rank in getattr(launcher, "ranks", ()):
                with suppress(psutil.NoSuchProcess):
                    rank.kill()


def scores(http, prompt):
    """Collects the logprobs of the prompt and of a greedy reply, to cover both prefill and decode."""
    body = {
        "prompt": prompt,
        "echo": True,
        "logprobs": 0,
        "temperature": 0,
        "max_tokens": 8,
        "ignore_eos": True,
    }
    return http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"][1:]


@pytest.mark.parametrize("case", ["llama", "mixtral"])
@pytest.mark.parametrize(("flag", "tolerance"), [(TENSOR, 0.005), (PIPELINE, 0)])
def test_two_ranks_match_one_process_and_repeat_exactly(tmp_path, case, flag, tolerance):
    model = tiny.write_model(tmp_path, case)
    with serving(model, quantization="none") as whole:
        expected = [scores(whole.http, prompt) for prompt in PROMPTS]
    runs = []
    for users in (1, 3):
        with sharded(model, flag, "--quantization=none") as launcher, ThreadPoolExecutor(users) as pool:
            runs.append(list(pool.map(lambda prompt: scores(launcher.http, prompt), PROMPTS)))
            launcher.terminate()
            assert (launcher.wait(60), launcher.stderr.read()) == (0, "")
    assert runs[0] == runs[1]
    assert np.abs(np.concatenate(runs[0]) - np.concatenate(expected)).max() <= tolerance


@pytest.mark.parametrize(("flag", "tolerance"), [(TENSOR, 0.005), (PIPELINE, 0)])
def test_ranks_share_one_budget_among_three_kinds_of_cache_and_keep_them_on_disk(tmp_path, flag, tolerance):
    """The budget is so small that each kind takes over slots' memory from the others."""
    model = tiny.write_model(tmp_path / "model", "lfm3")
    with serving(model, quantization="none") as whole:
        expected = [scores(whole.http, prompt) for prompt in PROMPTS]
    flags = flag, "--quantization=none", "--kv-cache-tokens=96", f"--kv-cache-dir={tmp_path / 'pages'}"
    body = {"prompt": PROMPTS[0], "temperature": 0, "logprobs": 0, "max_tokens": 4}
    replies = []
    for _ in range(2):
        with sharded(model, *flags) as launcher:
            replies.append(launcher.http.post("/v1/completions", json=body).json())
            for prompt, logprobs in zip(PROMPTS, expected, strict=True):
                assert scores(launcher.http, prompt) == pytest.approx(logprobs, abs=tolerance)
            launcher.send_signal(signal.SIGINT)
            assert launcher.wait(60) == 0
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 64]
    assert replies[0]["choices"] == replies[1]["choices"]


def test_both_kinds_at_once_keep_their_pages_on_disk(tiny_llama, server, tmp_path):
    body = {"prompt": PROMPTS[0], "temperature": 0, "logprobs": 0, "max_tokens": 1}
    replies = []
    for is_echoed in (False, True):
        with sharded(tiny_llama, TENSOR, PIPELINE, f"--kv-cache-dir={tmp_path}") as launcher:
            assert len(launcher.ranks) == 4
            replies.append(launcher.http.post("/v1/completions", json=body).json())
            if is_echoed:  # of two kinds, so that the kernel cannot merge them
                launcher.ranks[0].send_signal(signal.SIGINT)
                launcher.ranks[0].terminate()
            else:
                launcher.send_signal(signal.SIGINT)
            assert launcher.wait(60) == 0
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 64]
    assert replies[0]["choices"] == replies[1]["choices"]
    whole = server.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"]
    assert replies[0]["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(whole, abs=0.05)  # in int8


@pytest.mark.parametrize("flag", [TENSOR, PIPELINE])
def test_ranks_may_have_different_instruction_sets(tiny_llama, flag):
    with serving(tiny_llama, quantization="none") as whole:
        expected = scores(whole.http, PROMPTS[0])
    own = ["--instruction-set=auto", "--instruction-set=portable"]
    with sharded(tiny_llama, flag, "--quantization=none", "--threads=1", each_rank=own) as launcher:
        assert scores(launcher.http, PROMPTS[0]) == pytest.approx(expected, abs=0.005)
        backend = next(line for line in launcher.stdout if "Back end" in line)
    assert "cpu, portable, 1 thread" in backend and f"cpu, {supported()[0].name}, 1 thread" in backend


@pytest.mark.parametrize(
    ("fate", "cause"), [(signal.SIGKILL, "rank"), (signal.SIGSTOP, "Rank 1 has been silent")]
)
def test_a_lost_rank_ends_requests_with_an_error_and_every_process(tiny_llama, fate, cause):
    body = {"prompt": "a", "max_tokens": 250, "n": 128, "ignore_eos": True, "stream": True}
    with sharded(tiny_llama, TENSOR, "--max-num-seqs=1", "--rank-timeout-seconds=2") as launcher:
        with launcher.http.stream("POST", "/v1/completions", json=body) as reply:
            lines = filter(None, reply.iter_lines())
            next(lines)
            launcher.ranks[1].send_signal(fate)
            *_, last, _ = lines
        assert cause in json.loads(last.removeprefix("data: "))["error"]["message"]
        assert launcher.wait(60) != 0
        eventually(
            lambda: not any(each.is_running() and each.status() != "zombie" for each in launcher.ranks)
        )


def test_sigterm_while_loading_is_no_failure(tiny_llama):
    def has_its_port():
        with suppress(psutil.Error):
            return any(
                each.environ().get("PMI_RANK") == "0"
                and link.status == "LISTEN"
                and link.laddr.ip == "127.0.0.1"
                for each in launcher.children(True)
                if each.name() != "sh"
                for link in each.net_connections()
            )

    command = [*OCTAVO, "serve", tiny_llama, "--port=0", TENSOR]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            eventually(has_its_port)
        finally:
            launcher.terminate()
        assert "ERROR" not in launcher.communicate(timeout=60)[1]
        assert launcher.returncode == 0


def test_an_impossible_split_is_one_line(tiny_llama):
    status, _, error = run("serve", tiny_llama, "--port=0", "--pipeline-parallel-size=9")
    assert (status, error.count("\n")) == (1, 1)
    assert "sizes 1 to 2 work" in error


@pytest.mark.parametrize(("processes", "warnings"), [(1, 0), (2, 2)])
def test_a_launcher_with_no_size_flag_gets_a_warning(tmp_path, processes, warnings):
    command = [MPIEXEC, "-disable-auto-cleanup", "-n", str(processes), *OCTAVO, "serve", tmp_path, "--port=0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL)
    assert done.stderr.count("add --tensor-parallel-size") == warnings


@pytest.mark.parametrize(("flags", "remedy"), [((), "add --tensor-parallel-size"), ((TENSOR,), "--mpi=pmi2")])
def test_tasks_of_srun_that_do_not_share_the_model_get_a_warning(tmp_path, monkeypatch, flags, remedy):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    command = [*OCTAVO, "serve", tmp_path, "--port=0", *flags]
    assert remedy in subprocess.run(command, capture_output=True, text=True, timeout=120).stderr


def test_ranks_with_different_weights_do_not_serve(tiny_llama, tmp_path):
    weights = tiny.write_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\x7f\x3e")
    ranks = [["-n", "1", *OCTAVO, "serve", model, "--port=0", TENSOR] for model in (tiny_llama, tmp_path)]
    command = [MPIEXEC, "-disable-auto-cleanup", *ranks[0], ":", *ranks[1]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "has another model or --quantization than rank 0" in done.stderr
