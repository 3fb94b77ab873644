"""Grammars that take too much time or memory, and the requests beside them."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from octavo.server.decoding.grammar import local
from octavo.server.decoding.grammar.limits import TimeDebt
from octavo.server.decoding.grammar.matcher import Grammar
from octavo.server.decoding.grammar.rules import json_rule, regex_rule
from octavo.server.decoding.grammar.workers import GrammarWorkers
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.request import merge
from octavo.server.errors import RequestError
from octavo.server.runtime.schema_rules import content_rule
from tests.support.engines import generate, running
from tests.support.servers import eventually, hosting

ENDLESS_RULE = 'start: /[0-9]/ /[0-9]/ p::0x0\np::_ : p::incr([0:64]) "a" | "b"'
SWELLING_REGEX = "a?" * 60_000 + "b"
LARGE_SCHEMA = {"const": 1, "description": "a" * 100_001}
ORDINARY = {"structured_outputs": {"regex": "[a-z]{40}"}, "max_tokens": 50}


def descendants():
    alive = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # it has ended since it was listed
            if process.status() != psutil.STATUS_ZOMBIE:
                alive.add(process)
    return alive


@pytest.fixture(scope="module")
def processes():
    """Lists the processes that have been started for this file's tests."""
    others = descendants()
    return lambda: descendants() - others


@pytest.fixture(scope="module")
def runtime(tiny_llama, processes):
    with running(tiny_llama, backend="numpy", max_grammar_seconds=1, max_grammar_mb=32) as runtime:
        yield runtime
    eventually(lambda: not processes())


@pytest.fixture
def server(runtime):
    with hosting(runtime) as server:
        yield server


def letters(runtime, seed=1):
    params = SamplingParams(seed=seed, n=2, max_tokens=50)
    return runtime.request_builder.completion(
        ["a"], params, content=regex_rule("regex", "[a-z]{40}")
    ).compiled()


def shared_worker(processes):
    eventually(lambda: len(processes()) == 2)  # with the fork server
    (worker,) = (each for each in processes() if each.ppid() != os.getpid())
    return worker


def test_a_mask_that_never_ends_fails_its_request_alone(server):
    expected = server.complete(**ORDINARY).choices
    with ThreadPoolExecutor(1) as pool:
        outputs = {"grammar": ENDLESS_RULE}
        refusal = pool.submit(server.refusal, "/v1/completions", prompt="a", structured_outputs=outputs)
        while not refusal.done():
            assert server.complete(**ORDINARY).choices == expected
    assert refusal.result().param == "structured_outputs.grammar"
    assert refusal.result().message.startswith(("The grammar took over", "The grammar needs more"))


def test_rules_with_parameters_that_end_still_work(server):
    grammar = 'start: p::0x0\np::_ : "a" p::incr([0:8]) %if lt([0:8], 3) | "b" %if eq([0:8], 3)'
    assert server.complete(structured_outputs={"grammar": grammar}).choices[0].text == "aaab"


@pytest.mark.parametrize(
    ("limits", "flag"),
    [
        ({"max_grammar_mb": 16, "max_grammar_seconds": 60}, "--max-grammar-mb"),
        ({"max_grammar_mb": 4000, "max_grammar_seconds": 1}, "--max-grammar-seconds"),
    ],
)
def test_a_compile_ends_at_either_limit_and_leaves_nothing_running(tiny_llama, limits, flag):
    others = descendants()
    with running(tiny_llama, backend="numpy", **limits) as runtime, hosting(runtime) as server:
        outputs = {"regex": SWELLING_REGEX}
        assert flag in server.refusal("/v1/completions", prompt="a", structured_outputs=outputs).message
        eventually(lambda: len(descendants() - others) == 1)  # the fork server
        assert server.complete(**ORDINARY).choices[0].finish_reason == "stop"


def test_large_grammars_queue_among_themselves(server, monkeypatch):
    over = threading.Event()
    begun = []
    with monkeypatch.context() as patched, ThreadPoolExecutor(3) as pool:
        compile_ = Grammar.compile

        def held(grammar):
            if threading.current_thread().name.startswith("octavo-grammar"):
                begun.append(grammar)
                over.wait(60)
            compile_(grammar)

        patched.setattr(Grammar, "compile", held)
        patched.setattr(Grammar, "compile_seconds", 0.2)
        body = {"prompt": "a", "structured_outputs": {"json": LARGE_SCHEMA}}
        replies = [pool.submit(server.http.post, "/v1/completions", json=body) for _ in range(3)]
        eventually(lambda: len(begun) == 2 and server.service.open_requests == 3)
        assert server.complete(**ORDINARY).choices[0].finish_reason == "stop"
        time.sleep(1)  # the third is now late
        over.set()
        assert sorted(reply.result().status_code for reply in replies) == [200, 200, 429]


def test_requests_with_one_large_grammar_share_a_worker(runtime, processes):
    rule = json_rule("schema", LARGE_SCHEMA)
    requests = [
        runtime.request_builder.completion(["a"], SamplingParams(), content=rule).compiled()
        for _ in range(70)
    ]
    assert len(processes()) <= 3  # with the fork server, and perhaps the shared worker
    assert [choice.text for (choice,) in generate(runtime.engine, *requests)] == ["1"] * 70


def test_the_workers_together_have_a_limit_on_memory(runtime, processes):
    rules = [json_rule("schema", LARGE_SCHEMA | {"title": str(number)}) for number in range(30)]
    requests = [runtime.request_builder.completion(["a"], SamplingParams(), content=rule) for rule in rules]
    for request in requests:
        with suppress(RequestError):
            request.compiled()
    eventually(lambda: len(processes()) <= 20)  # 80 MB, of which each counts as at least 4 MiB
    for request in requests:
        request.grammar.release()


def test_choices_that_wait_for_a_lost_worker_are_all_sent_to_the_next(runtime):
    grammar = letters(runtime).grammar
    first = grammar.start(0)
    second = grammar.start(1)
    token = runtime.model.tokenizer.token_bytes.index(b"a")
    first.advance(token)
    grammar.release()
    second.advance(token)
    eventually(lambda: grammar.receive() is not None and not first.waiting and not second.waiting)
    assert first.allowed.mask == second.allowed.mask
    grammar.release()


@pytest.mark.parametrize("mishap", ["worker dies", "paused"])
def test_a_reply_that_loses_its_worker_goes_on_unchanged(runtime, processes, mishap):
    engine = runtime.engine
    (expected,) = generate(engine, letters(runtime))
    request = letters(runtime)
    engine.add(request)
    events = [event for _ in range(5) for event in engine.step()]
    if mishap == "paused":
        engine.pause(request)
        engine.resume(request)
    else:
        shared_worker(processes).kill()
    while engine.busy:
        events += engine.step()
    shared_worker(processes)  # it was not the cause, so it has had no private one
    assert [each.text for each in merge([delta for _, delta in events])] == [each.text for each in expected]


def test_a_stuck_worker_holds_up_no_other_request(runtime, processes):
    engine = runtime.engine
    stuck = letters(runtime)
    plain = runtime.request_builder.completion(["a"], SamplingParams(max_tokens=20, ignore_eos=True))
    worker = shared_worker(processes)
    worker.send_signal(signal.SIGSTOP)
    try:
        engine.add(stuck)
        engine.add(plain)
        events = [event for _ in range(25) for event in engine.step()]
    finally:
        worker.send_signal(signal.SIGCONT)
    assert [request for request, delta in events if delta.finish_reason] == [plain]
    while engine.busy:
        events += engine.step()
    assert [len(each.text) for each in merge([delta for each, delta in events if each is stuck])] == [40, 40]


def test_a_simple_schema_needs_no_worker_once_it_is_known_and_moves_to_one_if_it_is_slow(
    runtime, monkeypatch
):
    def texts():
        rule = json_rule("schema", {"type": "array", "items": {"enum": ["a", 2, None]}, "minItems": 4})
        params = SamplingParams(seed=1, n=2, max_tokens=40)
        request = runtime.request_builder.completion(["a"], params, content=rule).compiled()
        return [choice.text for choice in generate(runtime.engine, request)[0]]

    monkeypatch.setattr(local, "_MOST_DEBT_SECONDS", 60)
    monkeypatch.setattr(local, "_MOST_COMPILE_SECONDS", -1)
    from_a_worker = texts()
    monkeypatch.setattr(local, "_MOST_COMPILE_SECONDS", 60)
    assert texts() == from_a_worker
    connections = []
    connect = GrammarWorkers.connect
    monkeypatch.setattr(GrammarWorkers, "connect", lambda *args: connections.append(1) or connect(*args))
    assert (texts(), connections) == (from_a_worker, [])
    monkeypatch.setattr(TimeDebt, "is_too_high", True)
    assert (texts(), connections) == (from_a_worker, [1])
    monkeypatch.setattr(local.LocalParsers, "advance", None)  # it is never tried again
    assert texts() == from_a_worker


def test_a_paused_reply_to_a_simple_schema_goes_on_unchanged(runtime, monkeypatch):
    def request():
        rule = json_rule("schema", {"type": "array", "items": {"enum": ["b", 3]}, "minItems": 9})
        params = SamplingParams(seed=1, max_tokens=40)
        return runtime.request_builder.completion(["a"], params, content=rule).compiled()

    monkeypatch.setattr(local, "_MOST_COMPILE_SECONDS", 60)
    engine = runtime.engine
    ((expected,),) = generate(engine, request())
    paused = request()
    engine.add(paused)
    events = [event for _ in range(5) for event in engine.step()]
    engine.pause(paused)
    engine.resume(paused)
    while engine.busy:
        events += engine.step()
    assert merge([delta for _, delta in events])[0].text == expected.text


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"pattern": "a"}}},
        {"patternProperties": {"a": {}}},
        {"prefixItems": [{"const": 1}, {"const": " " * 300}]},
        {"enum": [1, [0] * 300]},
        {"multipleOf": 7},
        {"not": {"const": 1}},
        {"properties": {"a" * 300: {}}},
        {"required": ["a" * 300]},
        {"$ref": "#/hidden", "hidden": {"pattern": "a"}},
        {"propertyNames": {"pattern": "a"}},
        {"properties": {str(number): {"const": number} for number in range(200)}},
    ],
)
def test_a_schema_that_could_be_costly_never_runs_in_the_server(schema):
    assert not content_rule(json_rule("schema", schema)).has_cheap_tokens
    cheap = {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"pattern": {"format": "date"}}}}}
    assert content_rule(json_rule("schema", cheap)).has_cheap_tokens
