"""Real weights against transformers."""

import json

import numpy as np
import pytest

from octavo.model.loader import load_model
from octavo.server.decoding.sampling.params import SamplingParams
from tests.support.backends import all_logits, log_softmax
from tests.support.engines import generate, running
from tests.support.real import GPT2, PASSAGE, PROMPTS, SMOLLM, TEXTS
from tests.support.tiny import GOLDEN

pytestmark = pytest.mark.parametrize("name", [SMOLLM, GPT2])
EXPECTED = json.loads((GOLDEN / "real.json").read_text())


def top_logprobs(name, model, backend):
    """Those of transformers for its 32 likeliest tokens at each position, and ours for the same tokens."""
    saved = np.load(GOLDEN / "real.npz")
    key = name.partition("/")[2]
    ours = log_softmax(all_logits(model.plan, model.tokenizer.encode(PASSAGE), backend))
    return saved[f"{key}.logprobs"].astype(np.float64), np.take_along_axis(
        ours, saved[f"{key}.tokens"], axis=1
    )


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_float_weights_give_the_same_text_and_close_logits(name, backend):
    with running(name, backend=backend, quantization="none", kv_cache_tokens=256) as runtime:
        request = runtime.request_builder.completion(PROMPTS, SamplingParams(temperature=0, max_tokens=24))
        assert [choice.text for choice in generate(runtime.engine, request)[0]] == EXPECTED[name]["greedy"]
    expected, actual = top_logprobs(name, runtime.model, backend)
    assert np.abs(actual - expected).max() < 0.03


def test_auto_quantization_stays_close(name):
    """The tokens beyond the likeliest 32 count as one, so this is a little below the whole KL divergence."""
    p, q = (np.exp(each) for each in top_logprobs(name, load_model(name), "cpu"))
    p, q = (np.c_[each, np.maximum(1 - each.sum(axis=1), 1e-6)] for each in (p, q))
    assert (p * np.log(p / q)).sum(axis=1).mean() < 0.01


def test_token_ids(name):
    tokenizer = load_model(name).tokenizer
    assert [tokenizer.encode(text) for text in TEXTS] == EXPECTED[name]["ids"]
