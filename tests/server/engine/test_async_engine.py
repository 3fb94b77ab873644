"""The delivery of steps from the engine's thread to the event loop."""

import asyncio
import queue

import pytest

from octavo.server.engine import async_engine
from octavo.server.engine.async_engine import AsyncEngine
from octavo.server.engine.core import Load
from octavo.server.engine.request import Delta
from octavo.server.errors import RequestError


class OneChoice:
    num_choices = 1


class FedEngine:
    """Has one request, and takes a step whenever the test gives it an outcome."""

    def __init__(self):
        self.outcomes = queue.SimpleQueue()
        self.busy = False

    def add(self, request):
        self.request = request
        self.busy = True

    def abort(self, request):
        self.busy = False

    def load(self):
        return Load(0, 0, 0)

    def step(self, is_hurried):
        outcome = self.outcomes.get(timeout=60)
        if isinstance(outcome, Exception):
            raise outcome
        self.busy = not outcome.finish_reason
        return [(self.request, outcome)]


def converse(script):
    """Runs `script(feed)`, in which `await feed(*outcomes)` gives the texts of the next delivery."""

    async def main():
        engine = FedEngine()
        running = AsyncEngine(engine, stall_seconds=60)
        steps = running.generate(OneChoice())

        async def feed(*outcomes):
            for outcome in outcomes:
                engine.outcomes.put(outcome)
            return [delta.text for delta in await asyncio.wait_for(anext(steps), 30)]

        await script(feed)
        await running.close()

    asyncio.run(main())


def test_quick_steps_come_together_but_the_first_and_the_last_do_not_wait(monkeypatch):
    monkeypatch.setattr(async_engine, "_DELIVERY_SECONDS", 3600)

    async def script(feed):
        assert await feed(Delta(0, "a")) == ["a"]
        assert await feed(Delta(0, "b"), Delta(0, "c"), Delta(0, "d", finish_reason="stop")) == list("bcd")

    converse(script)


def test_one_long_delivery_does_not_pause_a_caller_that_keeps_up(monkeypatch):
    monkeypatch.setattr(async_engine, "_DELIVERY_SECONDS", 3600)
    paused = []
    monkeypatch.setattr(FedEngine, "pause", paused.append, raising=False)

    async def script(feed):
        await feed(Delta(0, "a"))
        assert len(await feed(*[Delta(0, "b")] * 100, Delta(0, "c", finish_reason="stop"))) == 101

    converse(script)
    assert not paused


def test_a_step_is_delivered_although_no_other_follows():
    async def script(feed):
        for text in "abc":
            assert await feed(Delta(0, text)) == [text]
        await asyncio.sleep(3 * async_engine._DELIVERY_SECONDS)  # until the loop no longer comes unasked
        assert await feed(Delta(0, "d")) == ["d"]
        assert await feed(Delta(0, "e", finish_reason="stop")) == ["e"]

    converse(script)


def test_steps_that_wait_come_before_the_news_that_the_engine_died(monkeypatch):
    monkeypatch.setattr(async_engine, "_DELIVERY_SECONDS", 3600)

    async def script(feed):
        assert await feed(Delta(0, "a")) == ["a"]
        assert await feed(Delta(0, "b"), ValueError()) == ["b"]
        with pytest.raises(RequestError, match="The engine has died"):
            await feed()

    converse(script)
