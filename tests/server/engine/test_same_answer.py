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
from tests.support.engines import generate, running

ROOMY = {"full": 128, "window": 128, "recurrent": 32}
CRAMPED = {"full": 15, "window": 7, "recurrent": 3}  # three sequences can start, and not all can end
PROMPT = tiny.tokens(150)
CASES = [(INSTRUCTION_SETS[0], "gpt2-odd-sizes", "none"), (INSTRUCTION_SETS[0], "gpt2", "auto")]
CASES += [(INSTRUCTION_SETS[0], case, "auto") for case in ("qwen3-moe", "gemma2", "qwen3_5", "lfm3")]
CASES += [(each, "llama", "q4_0") for each in INSTRUCTION_SETS]


def request(prompt, seed, max_tokens=40):
    return Request([prompt], SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True))


def capacity(plan, slots=None, **limits):
    """A capacity with every kind of cache that the plan has, and a budget for so many slots of each."""
    window = max(getattr(cache, "window", None) or 0 for cache in plan.caches) or None
    limits = {"tokens": 600, "outputs": 8, "sequences": 8} | limits
    batch = Capacity(**limits, context=256, pages=0, window=window)
    sizes = batch.slot_bytes(plan.caches)
    return batch.with_budget(sum(size * (slots or ROOMY)[kind] for kind, size in sizes.items()), sizes)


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
        backend.capacity = capacity(model.plan, **limits)
        return Engine(backend, model, prefix_cache)

    monkeypatch.setattr(Sampler, "sample", recording)
    with closing(CpuBackend(model.plan, capacity(model.plan), 1, isa)) as backend:
        alone, _ = run(engine(backend))
    assert len(set(alone)) == 40

    with closing(CpuBackend(model.plan, capacity(model.plan), 2, isa)) as backend:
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
            cramped = engine(backend, prefix_cache, slots=CRAMPED, tokens=16)
            assert run(cramped, *crowd([30, 31], 60)) == (alone, 0), "preempted"
            assert cramped.scheduler.preemptions > 0


@pytest.mark.parametrize("case", ["mistral-sliding", "qwen3_5"])
def test_windows_and_states_resume_with_the_same_bits(tmp_path, case):
    """Serves a chat whose last turn is rewritten, several choices, and a prompt that is scored."""
    folder = tiny.write_model(tmp_path / "model", case)

    def ask(runtime, prompt, n=1, **fields):
        params = SamplingParams(seed=0, n=n, max_tokens=20, ignore_eos=True)
        (choices,) = generate(runtime.engine, Request([prompt], params, logprobs=2, **fields))
        return [choice.logprobs for choice in choices], choices[0].usage.cached_tokens

    first = PROMPT[:100]
    second = first[:90] + PROMPT[100:]
    with running(folder, no_prefix_cache=True, threads=1) as runtime:
        expected = [ask(runtime, first, n=3), ask(runtime, second), ask(runtime, second, echoes=[""])]
    with running(folder, kv_cache_dir=str(tmp_path), threads=1) as runtime:
        assert ask(runtime, first, n=3) == expected[0]
        assert ask(runtime, second) == (expected[1][0], 80)
        assert ask(runtime, second, echoes=[""]) == expected[2]
    with running(folder, kv_cache_dir=str(tmp_path), threads=1) as runtime:
        assert ask(runtime, second) == (expected[1][0], 128)
