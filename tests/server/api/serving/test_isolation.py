"""One request cannot hurt another."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file

from octavo.server.scheduling.budget import TokenBudget
from tests.support import tiny
from tests.support.servers import Turnstile, eventually, serving

MIX = [
    {"ignore_eos": True, "echo": True},
    {"min_tokens": 80, "presence_penalty": 1, "frequency_penalty": 0.5},
    {"structured_outputs": {"regex": "[a-z]{70}"}},
    {"repetition_penalty": 1.5, "typical_p": 0.8, "top_k": 50},
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_frees_its_pages_within_two_steps(tiny_llama, monkeypatch, stage, stream):
    monkeypatch.setattr(TokenBudget, "prompt_tokens", lambda *_, **__: 16)
    endless = {"prompt": [5], "max_tokens": 200, "ignore_eos": True}
    with (
        serving(tiny_llama, backend="numpy", max_num_seqs=1 if stage == "queued" else 2) as server,
        Turnstile(server.runtime, monkeypatch) as turnstile,
        server.posting(endless),  # so that steps go on
    ):
        scheduler = server.runtime.engine.scheduler
        commands = server.async_engine._commands
        turnstile.let_through(0)
        with server.posting(endless | {"prompt": tiny.tokens(100), "stream": stream}):
            eventually(lambda: commands.qsize() == 1)
            turnstile.let_through(9 if stage == "decode" else 2)
            sequence = [*scheduler.running, *scheduler.waiting][1]
            assert len(sequence.pages) == {"queued": 0, "prefill": 2, "decode": 7}[stage]
        eventually(lambda: commands.qsize() == 1)
        turnstile.let_through(1)
        assert len(scheduler.running) + len(scheduler.waiting) == 1
        assert scheduler.caches.pools["full"].num_held == 1


class Panic(BaseException):
    """As a Rust library raises."""


@pytest.mark.parametrize("fault", [MemoryError, Panic])
def test_a_step_that_fails_does_not_stop_the_engine(server, monkeypatch, fault):
    before = server.complete().choices
    prompt = tiny.tokens(40, fault.__name__)
    with monkeypatch.context() as patched:
        patched.setattr(server.runtime.engine.backend, "forward", Mock(side_effect=fault))
        assert server.refusal("/v1/completions", 500, prompt=prompt).type == "server_error"
    assert server.complete(prompt).usage.prompt_tokens_details.cached_tokens == 0
    assert server.complete().choices == before


def test_a_crowd_in_a_small_cache_gets_the_answers_of_an_idle_server(tiny_llama, server):
    def ask(target, number):
        prompt = tiny.tokens(20 + number, str(number % 3))
        if number % 5 == 0:
            return target.refusal("/v1/completions", prompt=[*prompt, -1])
        fields = {"temperature": 1, "seed": number, "max_tokens": 90, "n": 2, "logprobs": 1}
        return target.complete(prompt, **fields, **MIX[number % len(MIX)]).choices

    with serving(tiny_llama, kv_cache_tokens=256) as cramped, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, [cramped] * 16, range(16))) == [ask(server, number) for number in range(16)]
        assert cramped.runtime.engine.scheduler.preemptions > 0


def test_a_numeric_fault_fails_only_its_own_request(tmp_path):
    path = tiny.write_model(tmp_path, "llama-biases") / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][0] = np.nan
    save_file(weights, path)
    with serving(tmp_path, kv_cache_tokens=32, chat_template="{{ bos_token }}") as server:
        before = server.complete([5, 6]).choices
        assert "not finite" in server.refusal("/v1/completions", 500, prompt=[0] * 31).message
        with pytest.raises(openai.APIError, match="not finite"):
            server.complete([0] * 31, stream=True)
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.client.responses.create(model=server.model, input="?", stream=True))
        assert server.complete([5, 6]).choices == before  # in pages that still hold the NaNs
