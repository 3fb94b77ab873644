"""What the server will not take on, and clients that stall."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from octavo.model.tokenizer import Tokenizer
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.protocol import json_limits
from tests.support import tiny
from tests.support.servers import HEAD, Turnstile, error_of, eventually, hosting, serving

# Megabytes of events, which is more than the sockets between the two ends will hold.
FLOOD = {"prompt": "a", "n": 64, "max_tokens": 250, "ignore_eos": True, "logprobs": 20, "seed": 1}


@pytest.fixture(scope="module")
def strict(tiny_llama):
    limits = {"max_n": 2, "max_prompts": 3, "max_stops": 1, "max_schema_chars": 200, "max_grammar_seconds": 1}
    with serving(tiny_llama, backend="numpy", **limits) as server:
        yield server


@pytest.mark.parametrize(
    ("within", "beyond", "flag"),
    [
        ({"n": 2}, {"n": 3}, "--max-n"),
        ({"prompt": ["a"] * 3}, {"prompt": ["a"] * 2, "n": 2}, "--max-prompts"),
        ({"stop": ["x"]}, {"stop": ["x", "y"]}, "--max-stops"),
        ({"stop": "x" * 1024}, {"stop": "x" * 1025}, "--max-stop-chars"),
        (
            {"structured_outputs": {"regex": "a"}},
            {"structured_outputs": {"regex": "a" * 201}},
            "--max-schema-chars",
        ),
    ],
)
def test_a_refusal_names_its_flag(strict, within, beyond, flag):
    assert strict.complete(max_tokens=1, **within).choices
    assert flag in strict.refusal("/v1/completions", **{"prompt": "a"} | beyond).message


def test_a_body_is_counted_as_it_arrives(tiny_runtime):
    with hosting(tiny_runtime, max_body_bytes=100) as server:
        assert server.http.post("/v1/completions", content=b'{"prompt": "a"}'.ljust(100)).status_code == 200
        assert "--max-body-bytes" in error_of(server.http.post("/tokenize", content=b" " * 3_000_000)).message
        # Neither body ever ends.
        for rest in (
            b"Content-Length: 101\r\n\r\n",
            b"Transfer-Encoding: chunked\r\n\r\n65\r\n" + b" " * 101,
        ):
            with server.connect(HEAD + rest) as connection:
                assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(("depth", "status"), [(128, 200), (129, 400), (10_000, 400)])
def test_nesting(server, depth, status):
    body = b'{"prompt": "[[[", "max_tokens": 1, "metadata": %s}' % (b"[" * (depth - 1) + b"]" * (depth - 1))
    assert server.http.post("/v1/completions", content=body).status_code == status


@pytest.mark.parametrize(
    ("route", "field"),
    [("/v1/completions", "prompt"), ("/v1/responses", "input"), ("/v1/embeddings", "input")],
)
def test_a_hopeless_prompt_is_not_tokenized_whole(server, monkeypatch, route, field):
    seen = []
    ids = Tokenizer._ids
    monkeypatch.setattr(Tokenizer, "_ids", lambda self, text: seen.append(len(text)) or ids(self, text))
    monkeypatch.setattr(Tokenizer, "encode_for_pooling", None)
    assert server.refusal(route, **{field: "word " * 400_000}).code == "context_length_exceeded"
    assert 0 < sum(seen) < 10_000


def test_values_are_counted_but_not_within_strings(tiny_runtime):
    with hosting(tiny_runtime, max_json_values=100) as server:
        assert server.complete(metadata=['\\", [{' * 200 + "\\", *range(70)], max_tokens=1).choices
        for many in ([0] * 100, [[]] * 10):
            assert (
                "--max-json-values"
                in server.refusal("/v1/completions", 413, prompt="a", metadata=many).message
            )


def test_a_list_of_faults_is_refused_at_its_first(server):
    assert server.refusal("/v1/completions", prompt="a", stop=[1] * 5000).param == "stop[0]"
    assert server.refusal("/v1/chat/completions", messages=[{}] * 5000).param == "messages[0].role"
    extras = dict.fromkeys(map(str, range(5000)), 1)
    assert "5,000" in server.refusal("/v1/completions", prompt="a", structured_outputs=extras).message


def test_a_collected_reply_has_a_limit_that_a_stream_has_not(tiny_runtime):
    with hosting(tiny_runtime, max_reply_logprobs=30) as server:
        fields = {"logprobs": 2, "ignore_eos": True}
        assert server.complete(max_tokens=10, **fields).choices
        assert (
            "--max-reply-logprobs"
            in server.refusal("/v1/completions", prompt="a", max_tokens=11, **fields).message
        )
        assert server.complete(max_tokens=11, stream=True, **fields)


def test_large_requests_wait_apart_and_not_for_clients_that_left(tiny_runtime, monkeypatch):
    over = threading.Event()
    begun = []
    parse = json_limits.parse_body

    def slow(raw, *limits):
        if len(raw) > 1000:
            begun.append(raw)
            over.wait(60)
        return parse(raw, *limits)

    monkeypatch.setattr("octavo.server.api.body.parse_body", slow)
    with hosting(tiny_runtime) as server:
        with ExitStack() as stack:
            for _ in range(5):
                stack.enter_context(server.posting({"prompt": "a" * 40_000}))
            eventually(lambda: server.service.open_requests == 5 and len(begun) == 2)
            assert server.complete().choices
        eventually(lambda: server.service.open_requests == 0)
        over.set()
    assert len(begun) == 2


def test_the_end_of_a_drain_tells_an_unfinished_upload_why(tiny_runtime):
    with hosting(tiny_runtime, drain_seconds=0) as server:
        connection = server.connect(HEAD + b"Content-Length: 9\r\n\r\n{")
        eventually(lambda: server.service.open_requests == 1)
    with connection:
        assert connection.recv(12) == b"HTTP/1.1 503"


def test_a_long_text_of_few_tokens_is_not_hopeless(smollm):
    text = " " * 60_000
    assert len(smollm.runtime.request_builder.completion([text], SamplingParams()).prompts[0]) < 2048


def test_a_full_queue_refuses_more_and_loses_none(tiny_llama, monkeypatch):
    with (
        serving(tiny_llama, backend="numpy", max_num_seqs=1, http={"max_waiting_requests": 2}) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        with Turnstile(server.runtime, monkeypatch):
            accepted = [pool.submit(server.complete) for _ in range(3)]
            eventually(lambda: server.service.open_requests == 3)
            with pytest.raises(openai.RateLimitError) as refusal:
                server.complete()
            assert refusal.value.response.headers["retry-after"] == "1"
            assert server.http.get("/health").status_code == 200
        assert [each.result().choices for each in accepted] == [server.complete().choices] * 3


@pytest.mark.parametrize("sent", [b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{"])
def test_a_client_that_stops_sending_is_dropped(tiny_runtime, sent):
    with hosting(tiny_runtime, client_timeout_seconds=1) as server, server.connect(sent) as connection:
        assert connection.recv(1) == b""
        eventually(lambda: server.service.open_requests == 0)


def test_a_client_that_waits_for_its_answer_is_not_dropped(tiny_runtime, monkeypatch):
    with hosting(tiny_runtime, client_timeout_seconds=1) as server, ThreadPoolExecutor(1) as pool:
        with Turnstile(tiny_runtime, monkeypatch):
            reply = pool.submit(server.complete)
            for _ in range(2):  # each is given the whole timeout
                with server.connect(b"") as idle:
                    assert idle.recv(1) == b""
        assert reply.result().choices


def test_a_client_that_stops_reading_is_paused_and_loses_nothing(tiny_runtime):
    texts = [""] * FLOOD["n"]
    budget = tiny_runtime.engine.scheduler.caches.budget
    body = FLOOD | {"stream": True}
    with hosting(tiny_runtime) as server, server.http.stream("POST", "/v1/completions", json=body) as reply:
        eventually(lambda: server.async_engine.load.paused and not budget.held)
        expected = server.complete(**FLOOD | {"logprobs": None, "temperature": 1}).choices
        for line in reply.iter_lines():
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                texts[choice["index"]] += choice["text"]
    assert texts == [choice.text for choice in expected]


def test_a_client_that_never_reads_is_dropped(tiny_runtime):
    with hosting(tiny_runtime, client_timeout_seconds=1) as server, server.posting(FLOOD | {"stream": True}):
        eventually(lambda: 'status="499"' in server.http.get("/metrics").text)
        eventually(lambda: server.async_engine.load[:2] == (0, 0))


def test_large_uploads_do_not_shut_out_small_ones(tiny_runtime, monkeypatch):
    monkeypatch.setattr(
        "octavo.server.api.middleware.admission._LARGEST_BODIES_AT_ONCE", 0
    )  # so it is always full
    with hosting(tiny_runtime) as server:
        assert server.refusal("/v1/completions", 429, prompt="a" * 300_000).code == "server_overloaded"
        assert server.complete().choices


def test_a_long_text_is_counted_in_slices(server, monkeypatch):
    sizes = []
    ids = Tokenizer._ids
    monkeypatch.setattr(Tokenizer, "_ids", lambda self, text: sizes.append(len(text)) or ids(self, text))
    assert "over 262,144 tokens" in server.refusal("/tokenize", prompt="1" * 2_000_000).message
    assert max(sizes) <= 65_536
    assert sum(sizes) < 400_000


@pytest.mark.parametrize(
    "body", [{"prompt": " " * 3_000_000}, {"messages": [{"role": "user", "content": " " * 3_000_000}]}]
)
def test_a_text_of_megabytes_is_not_tokenized(server, monkeypatch, body):
    monkeypatch.setattr(Tokenizer, "_ids", None)
    assert server.refusal("/tokenize", **body).param == next(iter(body))


def test_the_prompts_of_a_request_have_a_limit_in_all(tiny_llama):
    with serving(tiny_llama, backend="numpy", max_prompt_tokens=20) as server:
        assert server.complete([[5] * 10] * 2, max_tokens=1).choices
        for route, body in [
            ("/v1/completions", {"prompt": [[5] * 7] * 3}),
            ("/v1/embeddings", {"input": [[5] * 7] * 3}),
            ("/v1/rerank", {"query": "a" * 15, "documents": ["b"] * 9}),
        ]:
            assert "--max-prompt-tokens" in server.refusal(route, **body).message


def test_the_text_of_a_reply_has_a_limit(tiny_runtime):
    letters = {"logit_bias": {str(tiny.tokenizer().token_to_id("a")): 100}}
    with hosting(tiny_runtime, max_reply_bytes=50) as server:
        assert server.complete(max_tokens=50, **letters).choices[0].text == "a" * 50
        assert server.complete(max_tokens=51, stream=True, **letters)
        for body in ({"max_tokens": 51}, {"echo": True, "n": 6, "stream": True, "max_tokens": 0}):
            refusal = server.refusal("/v1/completions", prompt="b" * 10, **letters, **body)
            assert "--max-reply-bytes" in refusal.message


def test_choices_are_made_only_as_they_can_run(tiny_runtime):
    engine = tiny_runtime.engine
    params = SamplingParams(n=100, max_tokens=3, ignore_eos=True)
    requests = [tiny_runtime.request_builder.completion([[token]], params) for token in range(5, 10)]
    for request in requests:
        engine.add(request)
    finished = 0
    while engine.busy:
        finished += sum(bool(delta.finish_reason) for _, delta in engine.step())
        assert len(engine.scheduler.running) + len(engine.scheduler.waiting) <= 2 * 64
    assert finished == 500


def test_a_request_may_have_512_tools(server):
    tools = [{"function": {"name": f"f{number}"}} for number in range(513)]
    refusal = server.refusal("/v1/chat/completions", messages=[{"role": "user", "content": ""}], tools=tools)
    assert (refusal.param, "512" in refusal.message) == ("tools", True)
