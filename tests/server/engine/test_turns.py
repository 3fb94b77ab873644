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


def test_short_steps_get_as_much_time_as_long_ones_and_no_credit_for_idleness(clock):
    turns = Turns()
    steps = []

    def work(name, seconds, count):
        for _ in range(count):
            turns.take(name)
            steps.append((name, seconds))
            clock.now += seconds
        turns.leave(name)

    turns.take("long")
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
