"""The cpu back end gives a sequence bit-identical logits, whatever else the engine is doing."""

from contextlib import closing
from dataclasses import replace

import pytest

from octavo.model.backends.cpu import CpuBackend
from octavo.model.loader import load_model
from octavo.model.plan.batch import Capacity
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.decoding.sampling.sampler import Sampler
from octavo.server.engine.core import Engine
from octavo.server.engine.request import Request
from tests.support import tiny
from tests.support.backends import INSTRUCTION_SETS
from tests.support.engines import generate

ROOMY = Capacity(tokens=600, outputs=8, sequences=8, context=256, pages=128)
PROMPT = tiny.tokens(150)
CASES = [(INSTRUCTION_SETS[0], "gpt2-odd-sizes", "none"), (INSTRUCTION_SETS[0], "gpt2", "auto")]
CASES += [(INSTRUCTION_SETS[0], case, "auto") for case in ("qwen3-moe", "gemma2")]
CASES += [(each, "llama", "q4_0") for each in INSTRUCTION_SETS]


def request(prompt, seed, max_tokens=40):
    return Request([prompt], SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True))


def crowd(lengths, max_tokens):
    return [request(tiny.tokens(n, str(n)), seed=n, max_tokens=max_tokens) for n in lengths]


@pytest.mark.parametrize(("isa", "case", "quantization"), CASES, ids=lambda v: getattr(v, "name", v))
def test_logits_are_bit_identical(tmp_path, monkeypatch, isa, case, quantization):
    model = load_model(str(tiny.write_model(tmp_path, case)), quantization)
    seen = []
    sample = Sampler.sample

    tokens = []

    def recording(sampler, logits, *rest):
        raw = logits.tobytes()
        token = sample(sampler, logits, *rest)
        if sampler._params.seed == 0:
            seen.append(raw)
            tokens.append(token)
        return token

    def run(engine, *others, prediction=()):
        seen.clear()
        tokens.clear()
        *_, (choice,) = generate(
            engine, *others, replace(request(PROMPT, seed=0), prediction=list(prediction))
        )
        return list(seen), choice.usage.cached_tokens

    def engine(backend, prefix_cache=False, **limits):
        backend.capacity = replace(ROOMY, **limits)
        return Engine(backend, model, prefix_cache)

    monkeypatch.setattr(Sampler, "sample", recording)
    with closing(CpuBackend(model.plan, ROOMY, 1, isa)) as backend:
        alone, _ = run(engine(backend))
    assert len(set(alone)) == 40

    with closing(CpuBackend(model.plan, ROOMY, 2, isa)) as backend:
        assert run(engine(backend)) == (alone, 0), "on two threads"
        assert run(engine(backend), *crowd([1, 7, 33, 90, 140], 25)) == (alone, 0), "batched"
        drafting = engine(backend)
        assert run(drafting, prediction=[*tokens[:12], 5, *tokens[13:]]) == (alone, 0), "drafted"
        assert 10 < drafting.accepted < drafting.drafted
        for most in (1, 7, 50):
            assert run(engine(backend, tokens=most, sequences=1)) == (alone, 0), "chunked"

        caching = engine(backend, prefix_cache=True)
        assert run(caching, request([*PROMPT[:70], 5], seed=1)) == (alone, 64), "sharing a prefix"
        assert run(caching) == (alone, 144), "from the prefix cache"

        for prefix_cache in (False, True):
            cramped = engine(backend, prefix_cache, pages=16)
            assert run(cramped, *crowd([30, 31], 60)) == (alone, 0), "preempted"
            assert cramped.scheduler.preemptions > 0
