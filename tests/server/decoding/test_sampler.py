import numpy as np
import pytest

from octavo.model.backends import sampling
from octavo.model.backends.sampling import Softmax, block_sums, draw
from octavo.server.decoding.sampling import distribution
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.decoding.sampling.sampler import Sampler
from octavo.server.errors import RequestError
from tests.support.sampling import PROMPT, SETTINGS, logits
from tests.support.tiny import GOLDEN


def sample(scores, count=1, **fields):
    """Samples `count` tokens, each as the first token of its own reply."""
    params = SamplingParams(seed=1, **fields)
    return [
        Sampler(params, number, PROMPT, Softmax()).sample(np.array(scores, np.float32))
        for number in range(count)
    ]


@pytest.mark.parametrize("case", SETTINGS)
def test_the_distribution_is_that_of_transformers(case, monkeypatch):
    expected = np.load(GOLDEN / "sampling.npz")[case]
    drawn_from = []
    draws = sample(logits(), 3000, **SETTINGS[case])
    shares = np.bincount(draws, minlength=len(expected)) / len(draws)
    assert not shares[expected == 0].any()
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected / len(draws)) + 1 / len(draws)).all()

    # Without rejection sampling, the last draw shows the kept set.
    monkeypatch.setattr(distribution, "_MIN_TOP_P_FOR_REJECTION", 1)
    for module in (distribution, sampling):
        monkeypatch.setattr(
            module, "draw", lambda weights, *_: drawn_from.extend(weights / weights.sum()) or 0
        )
    sample(logits(), **SETTINGS[case])
    assert sorted(filter(None, drawn_from)) == pytest.approx(sorted(expected[expected > 0]), rel=1e-4)


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_ways_to_be_greedy(fields):
    assert sample([1, 3, 2.9], 50, **fields) == [1] * 50


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"presence_penalty": 1}, [0, 1, 0, 0, 0, 0]),
        ({"frequency_penalty": 1}, [0, 1, 0, 1, 0, 2]),
        ({"repetition_penalty": 4.0}, [0, 2, 0, 0, 0, 0]),
    ],
)
def test_penalties_follow_the_reply_and_only_repetition_the_prompt(fields, expected):
    sampler = Sampler(SamplingParams(temperature=0, **fields), 0, [1], Softmax())
    assert [sampler.sample(np.array([3, 2.5, 0.9], np.float32)) for _ in expected] == expected


def test_top_p_breaks_ties_alike_by_rejection_and_by_sorting():
    assert set(sample([0] * 8, 200, top_p=0.5)) == set(sample([0] * 8, 200, top_p=0.499)) == {0, 1, 2, 3}


@pytest.mark.parametrize("uniform", [0, 0.5, 1 - 2**-53])
def test_a_token_with_no_weight_is_never_drawn(uniform):
    weights = np.zeros(1000, np.float32)
    weights[[300, 700]] = 1
    assert draw(weights, block_sums(weights).cumsum(dtype=float), uniform) == (300 if uniform < 0.5 else 700)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_faulty_logits_are_an_error(fault):
    with pytest.raises(RequestError, match="not finite"):
        sample([1, fault, 2])
