"""Engines that share the cores, on a clock that only their steps move."""

import threading
from types import SimpleNamespace

import pytest

from octavo.server.engine import turns as turns_module
from octavo.server.engine.turns import Turns
from tests.support.servers import eventually


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(turns_module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


class Engine:
    """Stands for one, which `Turns` knows only by its identity."""


def test_short_steps_get_as_much_time_as_long_ones_and_no_credit_for_idleness(clock):
    turns = Turns()
    engines = {"long": Engine(), "short": Engine()}
    steps = []

    def work(name, seconds, count):
        for _ in range(count):
            turns.take(engines[name])
            steps.append((name, seconds))
            clock.now += seconds
        turns.leave(engines[name])

    turns.take(engines["long"])
    clock.now += 1000  # alone
    short = threading.Thread(target=work, args=("short", 0.002, 500))
    short.start()
    eventually(lambda: turns.is_contended)
    work("long", 0.1, 30)
    short.join()
    last_short = max(number for number, (name, _) in enumerate(steps) if name == "short")
    assert sum(seconds for name, seconds in steps[:last_short] if name == "long") == pytest.approx(
        1, abs=0.11
    )
    assert not turns.is_contended


def test_a_job_of_many_requests_gets_half_of_the_time_too(clock):
    turns = Turns()
    chat = Engine()
    embedder = Engine()
    requests = []

    def send_requests():
        for _ in range(10):
            turns.take(embedder)
            clock.now += 0.1
            requests.append(clock.now)
            turns.leave(embedder)

    turns.take(chat)
    job = threading.Thread(target=send_requests)
    job.start()
    while len(requests) < 10:
        eventually(lambda: turns.is_contended)  # the next request comes at once
        clock.now += 0.02
        turns.take(chat)
    turns.leave(chat)
    job.join()
    assert requests[-1] == pytest.approx(2, abs=0.11)
