"""Small random models against transformers."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo.model.backends.reference import ReferenceBackend
from octavo.model.backends.reference.head import HeadRunner
from octavo.model.errors import ModelError
from octavo.model.families import FAMILIES, build_plan, family_of
from octavo.model.formats import read_checkpoint
from octavo.model.loader import load_model
from octavo.model.plan.batch import Chunk
from octavo.model.plan.passes.fingerprint import sampled_fingerprint
from octavo.model.plan.passes.quantize import weight_types
from octavo.model.weights.checkpoint import Config
from tests.golden.cases import CASES
from tests.support import gpus, tiny
from tests.support.backends import FLOAT_ERROR, HALF_CACHE_ERROR, all_logits, logit_error, one_sequence
from tests.support.gguf_files import converted, write_gguf

CLASSIFIERS = [case for case in tiny.families() if case.endswith("-classifier")]
DEFAULTS = {case: saved["defaults"] for case, saved in tiny.families().items() if "defaults" in saved}
RUNS = [
    pytest.param(name, backend, marks=[pytest.mark.slow] if backend == "webgpu" else [])
    for name, case in CASES.items()
    for backend in case.backends
]


def test_every_family_has_a_case():
    for cases in (CASES, DEFAULTS):
        configs = [Config(tiny.GOLDEN, {"model_type": CASES[case].model_type}) for case in cases]
        assert {family_of(config).model_type for config in configs} == set(FAMILIES)


def test_the_records_are_those_of_the_cases():
    assert set(tiny.families()) == set(CASES)
    conversions = {f"{name}+{each}".rstrip("+") for name, case in CASES.items() for each in case.conversions}
    assert set(converted()) == conversions


@pytest.mark.parametrize(("case", "backend"), RUNS)
def test_logits_match_transformers(tmp_path, case, backend):
    if backend == "webgpu":
        gpus.require()
    assert logit_error(tiny.write_model(tmp_path, case), case, backend) < FLOAT_ERROR


@pytest.mark.parametrize("backend", ["numpy", "cpu", pytest.param("webgpu", marks=pytest.mark.slow)])
def test_a_float16_cache_stays_close(tmp_path, backend):
    if backend == "webgpu":
        gpus.require()
    error = logit_error(tiny.write_model(tmp_path, "gemma2"), "gemma2", backend, kv_type="f16")
    assert FLOAT_ERROR < error < HALF_CACHE_ERROR


def classifier_error(path, case, second_text=None):
    plan = load_model(str(path), kv_type="f32").plan
    capacity = one_sequence(50)
    chunk = Chunk(tiny.tokens(50), 0, range(capacity.pages), 50, second_text)
    rows = ReferenceBackend(plan, capacity).forward([chunk])
    logits = rows[0]
    if head := plan.label_head:
        logits = HeadRunner(head)(rows.mean(axis=0) if head.pooling == "mean" else rows[0])
    expected = tiny.expected(f"{case}.logits")
    return np.abs(logits - expected).max() / expected.std()


@pytest.mark.parametrize("case", CLASSIFIERS)
def test_a_classifiers_logits_match_transformers(tmp_path, case):
    assert classifier_error(tiny.write_model(tmp_path, case), case) < FLOAT_ERROR


@pytest.mark.parametrize("case", [case for case in CLASSIFIERS if case in converted()])
def test_a_converted_classifiers_logits_match_transformers(tmp_path, case):
    assert classifier_error(write_gguf(tmp_path / "model.gguf", case), case) < FLOAT_ERROR


def test_a_single_token_type_serves_both_texts_of_a_pair(tmp_path):
    case = "xlm-roberta-classifier"
    assert classifier_error(tiny.write_model(tmp_path, case), case, second_text=20) < FLOAT_ERROR


@pytest.mark.parametrize(
    ("case", "unused"),
    [
        ("roberta-classifier", ["roberta.pooler.dense.weight", "lm_head.dense.weight", "lm_head.bias"]),
        (
            "distilbert-classifier",
            ["vocab_transform.weight", "vocab_layer_norm.bias", "vocab_projector.bias"],
        ),
    ],
)
def test_an_encoders_heads_for_pretraining_are_passed_over(tmp_path, case, unused):
    shapes = tiny.families()[case]["shapes"] | dict.fromkeys(unused, (96, 96))
    tiny.write_weights(tiny.write_model(tmp_path, case), shapes, case)
    assert classifier_error(tmp_path, case) < FLOAT_ERROR


@pytest.mark.parametrize("case", DEFAULTS)
def test_a_setting_that_is_left_out_has_the_default_of_transformers(tmp_path, case):
    """The plans are compared, since logits would not show an epsilon of 1e-12 or a window of 4096."""
    tiny.write_model(tmp_path, case)
    plans = []
    for config in DEFAULTS[case].values():
        tiny.write_json(tmp_path / "config.json", config | {"tie_word_embeddings": True})
        plans.append(build_plan(read_checkpoint(tmp_path)))
    assert sampled_fingerprint(plans[0]) == sampled_fingerprint(plans[1])


@pytest.mark.parametrize("case", ["qwen2-sliding", "smollm3-sliding", "gemma2"])
def test_layers_follow_the_familys_rule_where_no_list_names_them(tmp_path, case):
    tiny.edit_json(tiny.write_model(tmp_path, case) / "config.json", layer_types=None, no_rope_layers=None)
    assert logit_error(tmp_path, case) < FLOAT_ERROR


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe", "granitemoe"])
def test_the_settings_of_another_familys_router_are_ignored(tmp_path, case):
    strays = {"routed_scaling_factor": 2.5, "n_group": 2, "topk_group": 1}
    tiny.edit_json(tiny.write_model(tmp_path, case) / "config.json", **strays)
    assert logit_error(tmp_path, case) < FLOAT_ERROR


@pytest.mark.parametrize(
    ("case", "ending", "missing"),
    [
        ("qwen3_5_moe", "shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"),
        ("granite4-h", "conv1d.bias", "ssm_conv1d.bias"),
        ("nemotron-h", "conv1d.bias", "ssm_conv1d.bias"),
        ("gpt-oss", "o_proj.bias", "attn_output.bias"),
        ("embeddinggemma2", "layers.1.self_attn.v_proj.weight", "attn_v.weight"),
    ],
)
def test_a_tensor_that_other_families_go_without_is_still_required(tmp_path, case, ending, missing):
    path = tiny.write_model(tmp_path, case) / "model.safetensors"
    save_file({name: values for name, values in load_file(path).items() if not name.endswith(ending)}, path)
    with pytest.raises(ModelError, match=f"missing tensor blk.*{missing}"):
        load_model(str(tmp_path))


@pytest.mark.parametrize(
    ("case", "setting", "cause"),
    [("qwen3_5", "num_attention_heads", "q_proj.weight has shape"), ("nomic-bert", "head_dim", "head size")],
)
def test_a_huge_size_is_refused_before_anything_of_that_size_is_made(tmp_path, case, setting, cause):
    tiny.edit_json(tiny.write_model(tmp_path, case) / "config.json", **{setting: 10**9})
    with pytest.raises(ModelError, match=cause):
        load_model(str(tmp_path))


def test_the_first_gemmas_say_gelu_and_mean_its_approximation(tmp_path):
    tiny.edit_json(tiny.write_model(tmp_path, "gemma") / "config.json", hidden_act="gelu")
    assert logit_error(tmp_path, "gemma") < FLOAT_ERROR


@pytest.mark.parametrize("case", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_floats_in_shards(tmp_path, case, dtype):
    assert logit_error(tiny.write_model(tmp_path, case, dtype=dtype, shards=3), case, "cpu") < FLOAT_ERROR


def test_longrope_takes_its_short_factors_for_a_short_context(tmp_path):
    plan = (
        load_model(str(tiny.write_model(tmp_path, "phi3-longrope")), "none", kv_type="f32")
        .limited_to(30)
        .plan
    )
    expected = tiny.expected("phi3-longrope.short")
    assert np.abs(all_logits(plan, tiny.tokens(30))[:, ::10] - expected).max() < FLOAT_ERROR * expected.std()


def test_gemma_3_as_it_is_published(tmp_path):
    """With the old spelling of its two RoPEs, inside a model that also sees images."""
    saved = tiny.families()["gemma3"]
    old = {
        "rope_theta": 500.0,
        "rope_local_base_freq": 50.0,
        "attn_logit_softcapping": 5.0,  # which transformers and llama.cpp ignore in this family
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    text = {k: v for k, v in saved["config"].items() if k not in ("rope_parameters", "layer_types")} | old
    tiny.write_json(
        tiny.write_model(tmp_path, "gemma3") / "config.json", {"model_type": "gemma3", "text_config": text}
    )
    weights = {
        f"language_model.{name}": tiny.weight(name, shape, "gemma3")
        for name, shape in saved["shapes"].items()
    }
    save_file(weights | {"vision_tower.head.weight": np.zeros(3, np.float32)}, tmp_path / "model.safetensors")
    assert logit_error(tmp_path, "gemma3") < FLOAT_ERROR


@pytest.mark.parametrize("case", ["llama-linear-rope", "llama-llama3-rope", "llama-yarn", "phi3-longrope"])
def test_the_old_spelling_of_rope_scaling(tmp_path, case):
    path = tiny.write_model(tmp_path, case) / "config.json"
    scaling = json.loads(path.read_text())["rope_parameters"]
    theta = scaling.pop("rope_theta")
    scaling["type"] = scaling.pop("rope_type")
    tiny.edit_json(path, rope_parameters=None, rope_theta=theta, rope_scaling=scaling)
    assert logit_error(tmp_path, case) < FLOAT_ERROR


def test_json_with_a_bom_and_crlf(tmp_path):
    for path in tiny.write_model(tmp_path).glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    assert logit_error(tmp_path, "llama") < FLOAT_ERROR


@pytest.mark.parametrize(
    ("case", "quantization", "types"),
    [
        ("llama", "auto", ["Q8_0"]),
        ("llama", "q4_0", ["Q4_0", "Q8_0"]),
        ("llama", "none", ["F32"]),
        ("bert", "auto", ["F32"]),
        ("mixtral", "auto", ["Q8_0", "F16"]),
        ("gpt2", "auto", ["Q8_0", "F16", "F32"]),
        ("gpt2-odd-sizes", "auto", ["F32", "F16"]),  # no row is whole blocks
    ],
)
def test_quantization_chooses_the_types(tmp_path, case, quantization, types):
    assert weight_types(load_model(str(tiny.write_model(tmp_path, case)), quantization).plan) == types
