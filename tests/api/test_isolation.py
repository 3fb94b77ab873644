"""One request cannot hurt another."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import tiny
from tests.support.servers import eventually, serving

MIX = [
    {"ignore_eos": True, "echo": True},
    {"min_tokens": 80, "presence_penalty": 1, "frequency_penalty": 0.5},
    {"structured_outputs": {"regex": "[a-z]{70}"}},
    {"repetition_penalty": 1.5, "typical_p": 0.8, "top_k": 50},
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(smollm, stream):
    scheduler = smollm.runtime.engine.scheduler
    body = json.dumps({"prompt": "a", "n": 2, "max_tokens": 2000, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", smollm.http.base_url.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        eventually(lambda: scheduler.running)
        sequence = scheduler.running[0]
    eventually(lambda: not scheduler.running and scheduler.pages.available == scheduler.pages.size)
    assert len(sequence.tokens) < 2000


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
