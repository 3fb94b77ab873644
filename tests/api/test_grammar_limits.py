"""Grammars that take too much time or memory, and the requests beside them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from octavo.server.decoding.grammar import workers
from octavo.server.decoding.grammar.rules import regex_rule
from octavo.server.decoding.params import SamplingParams
from octavo.server.engine.request import merge
from tests.support.engines import generate, running
from tests.support.servers import eventually, hosting

ENDLESS_RULE = 'start: /[0-9]/ /[0-9]/ p::0x0\np::_ : p::incr([0:64]) "a" | "b"'
SWELLING_REGEX = "a?" * 60_000 + "b"
ORDINARY = {"structured_outputs": {"regex": "[a-z]{40}"}, "max_tokens": 50}


def descendants():
    return {each for each in psutil.Process().children(recursive=True) if each.status() != "zombie"}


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
    return runtime.intake.completion(["a"], params, content=regex_rule("regex", "[a-z]{40}")).compiled()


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


def test_large_grammars_queue_among_themselves(server, runtime):
    large = {"regex": "a|" + "b" * 100_001}
    with ExitStack() as turns:
        for _ in range(workers._MOST_COMPILING):
            turns.enter_context(runtime.intake._grammar_workers.turn_to_compile())
        refusal = server.refusal("/v1/completions", 429, prompt="a", structured_outputs=large)
        assert refusal.code == "server_overloaded"
        assert server.complete(**ORDINARY).choices[0].finish_reason == "stop"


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
    assert [each.text for each in merge([delta for _, delta in events])] == [each.text for each in expected]


def test_a_stuck_worker_holds_up_no_other_request(runtime, processes):
    engine = runtime.engine
    stuck = letters(runtime)
    plain = runtime.intake.completion(["a"], SamplingParams(max_tokens=20, ignore_eos=True))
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
