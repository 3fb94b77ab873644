"""A prompt with images gives the same bits whatever the engine does, and the tower reads each tile once."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from octavo.model.loader import start_tower
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.core import Engine
from octavo.server.engine.request import Request
from octavo.server.engine.tower_runner import TowerRunner
from octavo.server.images import row_cache
from octavo.server.images.row_cache import RowCache
from octavo.server.scheduling.budget import TokenBudget
from octavo.server.scheduling.caches.disk import DiskCache
from octavo.server.text.chat import Chat, ImagePart
from tests.support import pictures, tiny
from tests.support.engines import generate, running
from tests.support.image_files import url_of

FIRST = pictures.noise(31, 20)
SECOND = pictures.noise(20, 45)
LIKE_FIRST = FIRST.rotate(180)  # it has the same tokens
QUESTION = ["in the", FIRST, "and", SECOND, "which is the taller?"]
SLOW = [pytest.param(case, marks=pytest.mark.slow) for case in ("idefics3", "gemma3-vision")]


class Bench:
    """One model's back end and tower, on which each test makes engines of its own."""

    def __init__(self, runtime, tower):
        self.runtime = runtime
        self.tower = tower
        self.capacity = runtime.engine.backend.capacity

    def engine(self, caches=False, disk=None, **limits):
        model = self.runtime.model
        backend = self.runtime.engine.backend
        backend.capacity = replace(self.capacity, **limits)
        runner = TowerRunner(self.tower, RowCache(model.vision.row_width, disk) if caches else None, 32)
        return Engine(backend, model, caches, store=disk, tower=runner)

    def request(self, parts, **params):
        content = [each if isinstance(each, str) else ImagePart(url_of(each)) for each in parts]
        params = SamplingParams(**{"seed": 0, "max_tokens": 20, "ignore_eos": True} | params)
        return self.runtime.request_builder.chat(
            Chat([{"role": "user", "content": content}]), params, logprobs=3
        )


@pytest.fixture(scope="module", params=["qwen3_5-vision", *SLOW])
def bench(request, tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("sees"), request.param)
    with (
        running(folder, threads=1, image_max_tokens=40, kv_cache_dtype="f16") as runtime,
        closing(start_tower(runtime.model.vision, runtime.engine.backend)) as tower,
    ):
        yield Bench(runtime, tower)


def scores(engine, request, *others):
    """Returns the log-probabilities of the request's first choice. The others come before it."""
    *_, choices = generate(engine, *others, request)
    assert len(choices[0].logprobs) > 10
    return choices[0].logprobs


def test_the_engine_gives_what_one_plain_step_does(bench):
    request = bench.request(QUESTION)
    vision = bench.runtime.model.vision
    tiles = [tile for each in (FIRST, SECOND) for tile in vision.tiles(each, vision.layout(*each.size))]
    placed = list(zip((tile.span for tile in request.tiles), tiles, strict=True))
    logits = pictures.prompt_logits(bench.runtime.model, request.prompts[0], placed, "cpu", threads=1)[-1]
    first = replace(request, chat=False)
    token, _, _, score = scores(bench.engine(), first)[0]
    assert score.logprob == pytest.approx(logits[token] - np.logaddexp.reduce(logits), abs=1e-5)


def test_the_same_bits_under_any_load(bench, monkeypatch):
    request = replace(bench.request(QUESTION), chat=False)
    alone = scores(bench.engine(), request)
    assert (
        scores(bench.engine(), replace(bench.request(["in the", LIKE_FIRST, *QUESTION[2:]]), chat=False))
        != alone
    )

    texts = [Request([tiny.tokens(n)], SamplingParams(max_tokens=60, ignore_eos=True)) for n in (3, 50)]
    crowd = [*texts, bench.request([SECOND]), bench.request(["in the", LIKE_FIRST], n=2)]
    assert scores(bench.engine(caches=True), request, *crowd) == alone, "in a crowd"

    drafting = bench.engine()
    assert scores(drafting, replace(request, prediction=[each.token for each in alone])) == alone, "drafted"
    assert drafting.accepted

    monkeypatch.setattr(TokenBudget, "tower_seconds", lambda *_, **__: 0)
    monkeypatch.setattr(TokenBudget, "prompt_tokens", lambda *_, **__: 7)
    assert scores(bench.engine(), request, *texts) == alone, "in the smallest slices and chunks"

    for caches in (False, True):
        engine = bench.engine(caches)
        engine.add(request)
        deltas = []
        for position in (10, len(request.prompts[0]) - 30, len(request.prompts[0]) + 5):
            while not any(each.num_computed > position for each in engine.scheduler.running):
                deltas += engine.step()
            engine.pause(request)
            engine.resume(request)
        while engine.busy:
            deltas += engine.step()
        assert [each for _, delta in deltas for each in delta.logprobs] == alone, "preempted"


def test_a_stream_goes_on_while_a_tile_is_read(bench, monkeypatch):
    monkeypatch.setattr(TokenBudget, "tower_seconds", lambda *_, **__: 0)
    engine = bench.engine()
    engine.speculates = False
    engine.add(Request([[5]], SamplingParams(max_tokens=200, ignore_eos=True)))
    engine.add(bench.request([FIRST]))
    steps = 0
    while not engine.tower.tiles_read:
        engine.step()
        steps += 1
    assert engine.generated >= steps > 2


def test_another_question_runs_no_tower(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(row_cache, "ROW_CACHE_BYTES", 2 * 16 * 4 * bench.runtime.model.vision.row_width)
    first = replace(bench.request([FIRST, "what is in the picture?"], n=3), chat=False)
    second = replace(bench.request([FIRST, "how tall is it?"]), chat=False)
    end = second.tiles[-1].span.stop
    assert end % 16, "the image's last page must have some of the question"
    expected = scores(bench.engine(), second)

    def ask(engine, request):
        before = engine.tower.tiles_read
        ((choice, *_),) = generate(engine, request)
        return engine.tower.tiles_read - before, choice.usage.cached_tokens, choice.logprobs == expected

    backend = bench.runtime.engine.backend
    with closing(DiskCache(tmp_path, 10**8, backend, b"tower")) as disk:
        engine = bench.engine(caches=True, disk=disk)
        assert ask(engine, first) == (len(first.tiles), 0, False)
        assert ask(engine, second) == (0, end // 16 * 16, True)
        for other in (bench.request([LIKE_FIRST, "how tall is it?"]), bench.request([FIRST], cache_salt="a")):
            assert ask(engine, replace(other, chat=False)) == (len(first.tiles), 0, False)
    with closing(DiskCache(tmp_path, 10**8, backend, b"tower")) as disk:
        third = bench.request([FIRST, "and now, after a restart?"])
        assert ask(bench.engine(caches=True, disk=disk), third)[:2] == (0, end // 16 * 16)
        assert scores(bench.engine(caches=True, disk=disk), second) == expected
    with closing(DiskCache(tmp_path, 10**8, backend, b"another tower")) as disk:
        assert ask(bench.engine(caches=True, disk=disk), second) == (len(first.tiles), 0, True)


def test_an_image_after_another_text_runs_no_tower(bench):
    engine = bench.engine(caches=True)
    moved = replace(bench.request(["the", FIRST]), chat=False)
    generate(engine, bench.request([FIRST]))
    assert scores(engine, moved) == scores(bench.engine(), moved)
    assert engine.tower.tiles_read == len(moved.tiles)


def test_a_tile_that_fails_ends_only_its_request(bench):
    broken = bench.request([SECOND])
    image = replace(broken.tiles[0].image, file=b"", digest=b"not cached")
    broken = replace(broken, tiles=[tile._replace(image=image) for tile in broken.tiles])
    error, (choice,) = generate(bench.engine(), broken, bench.request([FIRST]))
    assert "the image's file is empty" in error.message
    assert choice.finish_reason == "length"
