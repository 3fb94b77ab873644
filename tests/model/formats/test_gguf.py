"""Files as llama.cpp's converter writes them, against transformers."""

import numpy as np
import pytest

from octavo.model.formats.gguf.config import read_config
from octavo.model.formats.gguf.container import read_container
from octavo.model.loader import load_model
from octavo.model.plan.passes.fingerprint import sampled_fingerprint
from octavo.model.plan.passes.quantize import weight_types
from tests.support import tiny
from tests.support.backends import FLOAT_ERROR, all_logits, logit_error
from tests.support.gguf_files import AS_OCTAVO_0_1, case_of, converted, write_gguf


@pytest.mark.parametrize("case", [name for name in converted() if not name.endswith("+mmproj")])
def test_every_family(tmp_path, case):
    path = write_gguf(tmp_path / "model", case)
    assert logit_error(path, case_of(case)) < FLOAT_ERROR


@pytest.mark.parametrize("case", ["llama-biases", "llama-biases+fused", "gpt2"])
@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_half_floats(tmp_path, case, kind):
    assert logit_error(write_gguf(tmp_path / "model", case, kind), case_of(case)) < FLOAT_ERROR


@pytest.mark.parametrize("case", ["llama", "gpt2"])
def test_a_quantized_gguf_runs_as_stored(tmp_path, case):
    plan = load_model(str(write_gguf(tmp_path / "model.gguf", case, "Q4_0"))).plan
    assert weight_types(plan) == ["Q4_0"]
    expected, actual = (all_logits(plan, tiny.tokens(50), backend) for backend in ("numpy", "cpu"))
    assert np.abs(actual - expected).mean() < 0.03 * expected.std()  # from rounding the inputs to int8


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        # What the converter writes of a Granite 4 that has attention in every layer.
        (
            "granite",
            {
                "{arch}.attention.head_count_kv": [2, 2],
                "{arch}.rope.scaling.finetuned": True,
                "{arch}.expert_count": 0,
                "{arch}.expert_used_count": 0,
                "{arch}.ssm.state_size": 256,
            },
        ),
        ("llama", {"{arch}.attention.head_count": [4, 4], "{arch}.feed_forward_length": [160, 160]}),
        ("qwen3-moe", {"{arch}.expert_used_count": [2, 2], "{arch}.expert_feed_forward_length": [64, 64]}),
        ("gemma2", {"{arch}.attention.sliding_window_pattern": [True, False]}),
        ("llama", {"tokenizer.ggml.scores": [0] * tiny.VOCAB_SIZE}),
        (
            "llama-linear-rope",
            {
                "{arch}.rope.scaling.type": None,
                "{arch}.rope.scaling.factor": None,
                "{arch}.rope.scale_linear": 4.0,
            },
        ),
    ],
)
def test_other_ways_to_state_a_setting(tmp_path, case, keys):
    assert logit_error(write_gguf(tmp_path / "model.gguf", case, **keys), case) < FLOAT_ERROR


def test_yarn_attn_factor_is_ignored_with_a_note(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "llama-yarn")
    assert converted()["llama-yarn"]["settings"]["llama.rope.scaling.yarn_attn_factor"] == pytest.approx(
        0.878
    )
    (note,) = load_model(str(path)).checkpoint.notes
    assert "yarn_attn_factor is ignored" in note


def test_attn_factor_multiplies_the_magnitude_of_yarn(tmp_path):
    keys = {"{arch}.rope.scaling.attn_factor": float(0.9 / (1 + 0.1 * np.log(4)))}
    path = write_gguf(tmp_path / "model.gguf", "llama-yarn", **keys)
    assert logit_error(path, "llama-yarn-magnitude") < FLOAT_ERROR


def test_yarn_attn_factor_is_the_magnitude_in_a_file_of_octavo_0_1(tmp_path):
    keys = AS_OCTAVO_0_1 | {"{arch}.rope.scaling.yarn_attn_factor": 0.9}
    path = write_gguf(tmp_path / "model.gguf", "llama-yarn", **keys)
    assert logit_error(path, "llama-yarn-magnitude") < FLOAT_ERROR
    assert load_model(str(path)).checkpoint.notes == []


@pytest.mark.parametrize(
    ("stated", "writer", "scale"), [(None, {}, 32**-0.5), (0.0, {}, 32**-0.5), (None, AS_OCTAVO_0_1, 1)]
)
def test_a_granite_that_states_no_scale_for_its_scores(tmp_path, stated, writer, scale):
    path = write_gguf(tmp_path / "model.gguf", "granite", **{"{arch}.attention.scale": stated}, **writer)
    assert [op.scale for op in load_model(str(path)).plan.attentions()] == [scale] * 2


def test_an_early_gemma_2_has_the_caps_and_window_that_llama_cpp_assumes(tmp_path):
    usual = {
        "{arch}.attn_logit_softcapping": 50.0,
        "{arch}.final_logit_softcapping": 30.0,
        "{arch}.attention.sliding_window": 4096,
    }
    stated = load_model(str(write_gguf(tmp_path / "stated.gguf", "gemma2", **usual)))
    early = load_model(str(write_gguf(tmp_path / "early.gguf", "gemma2", **dict.fromkeys(usual))))
    assert sampled_fingerprint(early.plan) == sampled_fingerprint(stated.plan)


@pytest.mark.parametrize(("case", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemmas_scale_scores_by_their_width(tmp_path, case, layers):
    """No key says so, and llama.cpp tells them by their number of layers."""
    path = write_gguf(tmp_path / "model.gguf", case, **{"{arch}.block_count": layers})
    assert read_config(*read_container(path)).number("query_pre_attn_scalar") == 96 / 4
