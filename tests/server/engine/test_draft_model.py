"""A draft model changes how many steps a reply takes, and never a bit of it."""

import itertools
import math
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from octavo.server.decoding.drafts.ngram import NgramProposer
from octavo.server.decoding.drafts.payoff import Payoff
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.decoding.sampling.sampler import Guesser
from octavo.server.engine import draft_model
from octavo.server.engine.request import Request
from octavo.server.errors import SettingsError
from octavo.server.runtime import startup
from octavo.server.scheduling.sequence import Sequence
from tests.support import tiny
from tests.support.engines import generate, running

PROMPTS = [tiny.tokens(length, str(length)) for length in (150, 30, 7)]


@pytest.fixture
def always_drafts(monkeypatch):
    """Takes the clock out of the decision, and the n-gram drafts out of the count."""
    guessing, verifying = Payoff.is_worth_guessing, Payoff.is_worth_verifying  # which must not raise
    monkeypatch.setattr(Payoff, "is_worth_guessing", lambda *arguments: guessing(*arguments) or True)
    monkeypatch.setattr(Payoff, "is_worth_verifying", lambda *arguments: verifying(*arguments) or True)
    monkeypatch.setattr(NgramProposer, "propose", lambda _: [])
    monkeypatch.setattr(draft_model, "_READING_SHARE", math.inf)


def replies(engine, prompts, **fields):
    params = SamplingParams(seed=1, max_tokens=50, ignore_eos=True, **fields)
    results = generate(engine, *(Request([prompt], params, logprobs=2) for prompt in prompts))
    return [choice.logprobs for (choice,) in results]


@pytest.mark.parametrize("case", ["llama", "lfm3"])
def test_a_model_that_drafts_for_itself(tmp_path, monkeypatch, always_drafts, case):
    """Its guesses are all right only if its caches and random numbers are, also after a wrong guess."""
    folder = tiny.write_model(tmp_path, case)
    with running(folder, draft_model=str(folder), threads=2) as runtime:
        engine = runtime.engine
        engine.speculates = False
        settings = [{"temperature": 0}, {}, {"top_p": 0.7}, {"top_k": 5}]
        expected = [replies(engine, PROMPTS, **fields) for fields in settings]
        engine.speculates = True
        for fields, plain in zip(settings, expected, strict=True):
            assert replies(engine, PROMPTS[:1], **fields) + replies(engine, PROMPTS[1:], **fields) == plain
        assert engine.accepted == engine.drafted > 400

        guess = Guesser.guess
        turns = itertools.count(1)

        def every_fifth_is_wrong(guesser, logits):
            token, confidence = guess(guesser, logits)
            return (token + (next(turns) % 5 == 0)) % tiny.VOCAB_SIZE, confidence

        verdicts = []
        monkeypatch.setattr(Guesser, "guess", every_fifth_is_wrong)
        monkeypatch.setattr(Payoff, "record_guess", lambda _, __, is_right: verdicts.append(is_right))
        assert replies(engine, PROMPTS[1:2]) == expected[1][1:2]
        # A draft has seven guesses, and those after its first wrong one are never judged.
        judged = []
        for first in range(1, 200, 7):
            judged += [*itertools.takewhile(lambda turn: turn % 5, range(first, first + 7)), 0]
        assert verdicts[:35] == [bool(turn) for turn in judged[:35]]  # the reply's last drafts are shorter
        assert engine.draft_model.caches.budget.held == 0


def test_another_model_with_a_small_cache_in_a_crowd(tmp_path, always_drafts):
    drafter = tiny.write_model(tmp_path / "draft", "qwen3_5")
    tiny.edit_json(drafter / "config.json", max_position_embeddings=60)
    with running(tiny.write_model(tmp_path / "model"), draft_model=str(drafter), backend="numpy") as runtime:
        engine = runtime.engine
        engine.draft_model.caches.budget.size //= 3
        drafted = replies(engine, PROMPTS, n=1) + replies(engine, PROMPTS[1:])
        assert engine.drafted > engine.accepted
        engine.speculates = False
        plain = replies(engine, PROMPTS) + replies(engine, PROMPTS[1:])
    assert [[each.token for each in reply] for reply in drafted] == [
        [each.token for each in reply] for reply in plain
    ]


@pytest.mark.parametrize("length", [6, 7])
def test_a_long_lookup_beside_the_models_draft(tiny_llama, monkeypatch, always_drafts, length):
    """The lookup alone would fill the step's rows. It gets only its share, and the model the rest."""
    monkeypatch.setattr(NgramProposer, "propose", lambda self: [5] * length * (len(self._history) > 100))
    with running(tiny_llama, draft_model=str(tiny_llama), backend="numpy") as runtime:
        engine = runtime.engine
        assert [len(reply) for reply in replies(engine, PROMPTS[:2])] == [50, 50]
        assert engine.accepted > 30


def test_guesses_resume_after_a_step_that_was_held_up(tiny_llama, monkeypatch):
    """The times are made up: a step takes 40 ms, and the draft model's 2 ms, but its first 200 ms."""
    draft_times = itertools.chain([0.2], itertools.repeat(0.002))
    record_step, record_draft_step = Payoff.record_step, Payoff.record_draft_step
    monkeypatch.setattr(Payoff, "record_step", lambda self, rows, n, _: record_step(self, rows, n, 0.04))
    monkeypatch.setattr(Payoff, "record_draft_step", lambda own, _: record_draft_step(own, next(draft_times)))
    monkeypatch.setattr(NgramProposer, "propose", lambda _: [])
    with running(tiny_llama, draft_model=str(tiny_llama), backend="numpy") as runtime:
        engine = runtime.engine
        for _ in range(4):
            replies(engine, PROMPTS[2:])
        before = engine.accepted
        replies(engine, PROMPTS[2:])
        assert engine.accepted - before > 25


@pytest.mark.parametrize(("step_seconds", "has_read"), [(1, False), (100, True)])
def test_a_long_prompt_is_read_in_a_small_share_of_the_time(tiny_llama, monkeypatch, step_seconds, has_read):
    """The times are made up: a chunk of 16 tokens takes the draft model 3 s, and the reply has 50 steps."""
    record_step = draft_model.DraftModel.record_step
    monkeypatch.setattr(draft_model, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(
        draft_model.DraftModel, "record_step", lambda own, step, _: record_step(own, step, step_seconds)
    )
    monkeypatch.setattr(Payoff, "is_worth_guessing", lambda *_: True)
    monkeypatch.setattr(NgramProposer, "propose", lambda _: [])
    with running(tiny_llama, draft_model=str(tiny_llama), backend="numpy") as runtime:
        replies(runtime.engine, PROMPTS[:1])
        assert (runtime.engine.drafted > 0) == has_read
        assert not runtime.engine.draft_model._reading_seconds


def test_a_count_of_rows_that_was_held_up_is_tried_again():
    payoff = Payoff(8)
    payoff.record_step(1, 1, 0.040)
    payoff.record_draft_step(0.004)
    payoff.record_step(5, 1, 1.0)
    assert not payoff.is_worth_guessing(0.9, 3, 1)
    for _ in range(500):
        payoff.record_step(1, 1, 0.040)
    assert payoff.is_worth_guessing(0.9, 3, 1)


@pytest.mark.parametrize("no_prefix_cache", [False, True])
def test_the_draft_model_keeps_a_prompt_only_with_the_prefix_cache(tiny_llama, no_prefix_cache):
    settings = {"draft_model": str(tiny_llama), "backend": "numpy", "no_prefix_cache": no_prefix_cache}
    with running(tiny_llama, **settings) as runtime:
        replies(runtime.engine, PROMPTS[1:2])
        first_page = Sequence(PROMPTS[1]).page_hash(0)
        assert (first_page in runtime.engine.draft_model.caches.pools["full"]) != no_prefix_cache


def test_guesses_stop_where_they_do_not_pay():
    payoff = Payoff(8)
    payoff.record_step(1, 1, 0.040)
    payoff.record_draft_step(0.004)
    assert payoff.is_worth_guessing(1, 1, 1)
    assert not payoff.is_worth_guessing(0.3, 3, 1)
    for _ in range(30):
        payoff.record_guess(0.95, False)
    assert not payoff.is_worth_guessing(1, 1, 1)
    assert payoff.acceptance(0.95) < 0.3 < payoff.acceptance(0.8)


def test_a_doubtful_guess_is_left_out_while_sure_ones_make_tokens_cheap():
    def is_verified_after(accepted):
        payoff = Payoff(8)
        payoff.record_step(1, 1, 0.040)
        for _ in range(30):
            payoff.record_step(4, 1, 0.064)
            payoff.record_accepted(accepted)
        return payoff.is_worth_verifying(0.3, 1, 1)  # the row takes 8 ms, and a token 40 ms or 16 ms

    assert is_verified_after(accepted=0)
    assert not is_verified_after(accepted=3)


def test_the_served_model_is_closed_if_its_draft_model_cannot_start(tiny_llama, monkeypatch):
    backend = Mock()
    monkeypatch.setattr(startup, "start_backend", Mock(side_effect=[backend, MemoryError]))
    with pytest.raises(MemoryError):
        running(tiny_llama, draft_model=str(tiny_llama))
    backend.close.assert_called_once()


def test_another_vocabulary_is_refused(tiny_llama, tmp_path):
    path = tiny.write_model(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text().replace('"ll": 264', '"ll": 265').replace('"llo": 265', '"llo": 264'))
    with pytest.raises(SettingsError, match="token 264 differs: 'llo' against 'll'"):
        running(tiny_llama, draft_model=str(tmp_path))
