import random
from functools import partial

import pytest

from octavo.server.decoding.drafts.ngram import NgramProposer
from tests.support.real import PASSAGE


def tally(prompt, reply):
    """Runs a drafter as the engine would, and counts the steps taken and the draft tokens rejected."""
    drafter = NgramProposer(prompt, [])
    at = 0
    steps = 0
    wasted = 0
    while at < len(reply):
        drafts = drafter.propose()
        right = next(
            (n for n, draft in enumerate(drafts) if reply[at + n : at + n + 1] != [draft]), len(drafts)
        )
        for token in reply[at : at + right + 1]:
            drafter.record(token)
        at += right + 1
        steps += 1
        wasted += len(drafts) - right
    return steps, wasted


def test_a_copy_with_an_edit_takes_few_steps():
    source = list(range(300))
    steps, wasted = tally(source, [*source[:100], 900, 901, *source[103:]])
    assert steps < 80
    assert wasted <= 14


def test_it_backs_off_where_matches_do_not_go_on():
    rng = random.Random(0)
    prompt, reply = ([rng.randrange(4) for _ in range(1000)] for _ in range(2))
    assert tally(prompt, reply)[1] < 30


@pytest.mark.parametrize(
    "fields",
    [
        {"prediction": {"type": "content", "content": "The capital of France is Paris."}},
        {
            "prompt": f"{PASSAGE}\n\n{PASSAGE[:60]}",
            "stop": "1501",
            "temperature": 0.3,
            "seed": 1,
            "logprobs": 1,
        },
        {
            "structured_outputs": {
                "regex": "The (capital|city) of the French Republic is [A-Z][a-z]{2,6}, of course"
            }
        },
    ],
    ids=["prediction", "prompt", "grammar"],
)
def test_drafts_are_accepted_and_change_nothing(smollm, monkeypatch, fields):
    engine = smollm.runtime.engine
    if "prompt" in fields:
        ask = partial(smollm.complete, max_tokens=40, **fields)
    else:
        ask = partial(smollm.chat, "What is the capital of France?", max_tokens=40, logprobs=True, **fields)
    before = engine.accepted
    drafted = ask().choices
    assert engine.accepted > before + 3
    monkeypatch.setattr(engine, "speculates", False)
    before = engine.drafted
    assert ask().choices == drafted
    assert engine.drafted == before
