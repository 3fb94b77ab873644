"""Replicas behind vllm-router, and the routes that it needs."""

import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from octavo.server.protocol.messages import ChatMessage
from tests.support.servers import Server, eventually, hosting, serving

pytestmark = pytest.mark.slow

ROUTER = Path(sys.executable).with_name("vllm-router")
IMAGE = Path(__file__).parents[4] / "deploy" / "router.Dockerfile"
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"z": {"type": "boolean"}, "a": {"type": "null"}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "pair", "schema": SCHEMA}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def routing(*replicas):
    """With the image's own flags, but on loopback."""
    if not ROUTER.exists():
        pytest.skip("vllm-router is not installed")
    entrypoint = json.loads(IMAGE.read_text().partition("ENTRYPOINT")[2].replace("\\\n", ""))
    flags = [flag for flag in entrypoint[1:] if not re.match("--(host|port)=", flag)]
    port = free_port()
    flags += ["--host=127.0.0.1", f"--port={port}"]
    flags += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    router = Server(f"http://127.0.0.1:{port}", replicas[0].runtime, None)

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return router.http.get("/readiness").is_success

    command = [ROUTER, *flags, "--log-level=error", "--worker-urls", *(each.url for each in replicas)]
    with subprocess.Popen(command) as process, router.http:
        try:
            eventually(is_ready)
            yield router
        finally:
            process.kill()


@pytest.fixture(scope="module")
def replicas(tiny_llama):
    settings = {"threads": 1, "http": {"drain_seconds": 0}}
    with serving(tiny_llama, **settings) as first, serving(tiny_llama, **settings) as second:
        yield first, second


@pytest.fixture(scope="module")
def router(replicas):
    with routing(*replicas) as router:
        yield router


def test_rendering_gives_the_tokens_of_the_prompt(replicas):
    server = replicas[0]

    def post(route, **body):
        return server.http.post(route, json=body).raise_for_status().json()

    tokens = post("/tokenize", messages=HELLO)["tokens"]
    assert post("/v1/chat/completions/render", messages=HELLO, stream=True) == {"token_ids": tokens}
    assert post("/v1/responses/render", input="Hello") == {"token_ids": tokens}
    assert post("/v1/completions/render", prompt=["Hello", [5, 6]]) == [
        {"token_ids": post("/tokenize", prompt="Hello")["tokens"]},
        {"token_ids": [5, 6]},
    ]
    assert post("/v1/completions/render", prompt="a", structured_outputs={"regex": "("})  # not compiled
    assert server.refusal("/v1/chat/completions/render").param == "messages"
    assert server.refusal("/v1/responses/render", 404, input="a", model="other").param == "model"


def test_past_reasoning_may_have_the_name_that_the_router_gives_it():
    message = ChatMessage(role="assistant", content="Yes", reasoning="Hm")
    assert message.for_template("message")["reasoning_content"] == "Hm"


@pytest.mark.parametrize(
    ("route", "field", "fields"),
    [
        ("/v1/chat/completions", "messages", {}),
        ("/v1/chat/completions", "messages", {"response_format": FORMAT}),
        ("/v1/responses", "input", {}),
    ],
)
def test_a_conversation_returns_to_its_replica(router, route, field, fields):
    for letter in "abcd":
        messages = []
        computed = 0
        for _ in range(3):
            messages.append({"role": "user", "content": f"{letter}{len(route) + len(fields)}" * 14})
            reply = router.http.post(route, json={field: messages, "max_tokens": 1, **fields})
            usage = reply.raise_for_status().json()["usage"]
            kind = "prompt" if field == "messages" else "input"
            assert usage[f"{kind}_tokens_details"]["cached_tokens"] >= computed // 16 * 16
            computed = usage[f"{kind}_tokens"]


def test_the_router_does_not_change_the_answer(router, replicas):
    sampling = {"seed": 7, "temperature": 0.7, "top_p": 0.9, "typical_p": 0.8, "n": 2}
    for fields in ({"logprobs": True, "top_logprobs": 2}, {"response_format": FORMAT}):
        assert router.chat(**sampling, **fields).choices == replicas[0].chat(**sampling, **fields).choices
    fields = {"structured_outputs": {"regex": "[a-f]{9}"}, "seed": 7, "temperature": 1}
    streamed = "".join(chunk.choices[0].text for chunk in router.complete(stream=True, **fields))
    assert streamed == replicas[0].complete(**fields).choices[0].text
    vectors = [each.http.post("/v1/embeddings", json={"input": "a"}) for each in (router, replicas[0])]
    assert vectors[0].json()["data"] == vectors[1].json()["data"]
    assert [model.id for model in router.client.models.list()] == [router.model]
    assert router.refusal("/v1/completions", prompt="a", mirostat=2).param == "mirostat"


def test_a_replica_that_stops_loses_no_request(tiny_runtime, replicas):
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        leaving = stack.enter_context(hosting(tiny_runtime))
        with routing(leaving, replicas[0]) as router:

            def ask():  # on the one generating route that the router never tries again
                router.http.post("/v1/responses", json={"input": "a", "max_tokens": 2}).raise_for_status()

            ask()
            stopping = pool.submit(stack.close)
            eventually(lambda: leaving.service.is_stopping)
            assert httpx.get(f"{leaving.url}/health", trust_env=False).status_code == 503
            body = {"prompt": "a", "max_tokens": 1}
            assert httpx.post(f"{leaving.url}/v1/completions", json=body, trust_env=False).is_success
            while not stopping.done():
                ask()
            ask()
