"""What `--kv-cache-dtype auto` chooses, and that a model runs with it."""

import pytest

import octavo
from octavo.model.backends.cpu import isa
from octavo.server.runtime.startup import prepare_runtime
from octavo.server.settings import EngineSettings
from tests.support import tiny

HEADS_OF_64 = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


def write(folder, **changes):
    saved = tiny.families()["llama"]
    return str(tiny.write_model(folder, saved=saved | {"config": saved["config"] | HEADS_OF_64 | changes}))


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({}, {}, "int8"),
        ({}, {"max_model_len": 64}, "int8"),
        ({}, {"quantization": "none"}, "f16"),
        ({}, {"backend": "numpy"}, "f16"),
        ({}, {"backend": "webgpu"}, "f16"),
        ({}, {"instruction_set": "portable"}, "f16"),
        ({}, {"kv_cache_dtype": "q8"}, "q8"),
        ({"model_type": "mistral"}, {}, "f16"),
        ({"model_type": "mistral"}, {"kv_cache_dtype": "int8", "backend": "numpy"}, "int8"),
    ],
    ids=str,
)
def test_the_type_that_is_chosen(tmp_path, monkeypatch, config, settings, expected):
    monkeypatch.setattr(isa, "supported", lambda: list(isa.INSTRUCTION_SETS))
    model = prepare_runtime(write(tmp_path, **config), EngineSettings(**settings)).model
    assert {model.kv_type, *(op.kv_type for op in model.plan.attentions())} == {expected}


def test_an_int8_answer_is_the_same_alone_as_cached_and_in_a_crowd(tmp_path):
    prompt = tiny.tokens(150)
    params = octavo.SamplingParams(max_tokens=8, temperature=0)
    with octavo.LLM(write(tmp_path), kv_cache_dtype="int8", kv_cache_tokens=1024, threads=2) as llm:
        (alone,) = llm.generate(prompt, params, logprobs=3)
        _, crowded, _ = llm.generate([prompt[:140], prompt, prompt[7:]], params, logprobs=3)
    assert crowded.usage.cached_tokens > 128
    assert crowded.outputs[0].logprobs == alone.outputs[0].logprobs
