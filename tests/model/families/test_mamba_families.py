"""Granite 4 and Nemotron-H in the spellings that people have, and with settings that cannot be run."""

import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo.model.errors import ModelError
from octavo.model.formats.gguf.export import export
from octavo.model.loader import load_model
from tests.golden.cases.mamba import granite_as_published, nemotron_as_published
from tests.support import tiny
from tests.support.backends import FLOAT_ERROR, logit_error
from tests.support.gguf_files import converted_tensors, settings_of, write_gguf


def test_granite_4_as_it_is_published(tmp_path):
    granite_as_published(tiny.write_model(tmp_path, "granite4-h"))
    tiny.edit_json(tmp_path / "config.json", position_embedding_type="nope", time_step_limit=None)
    assert logit_error(tmp_path, "granite4-h") < FLOAT_ERROR


@pytest.mark.parametrize("case", ["nemotron-h", "nemotron-h-moe"])
def test_nemotron_as_it_is_published(tmp_path, case):
    """The first ones name a head's size otherwise. The model's code reads none of the other settings."""
    nemotron_as_published(tiny.write_model(tmp_path, case))
    unread = {"rms_norm_eps": 1.0, "rope_theta": 10000, "time_step_min": 0.5, "time_step_max": 0.6}
    tiny.edit_json(tmp_path / "config.json", head_dim=None, attention_head_dim=32, **unread)
    assert logit_error(tmp_path, case) < FLOAT_ERROR


def test_granites_experts_as_transformers_holds_them(tmp_path):
    path = tiny.write_model(tmp_path, "granitemoe") / "model.safetensors"
    weights = {}
    for name, values in load_file(path).items():
        name = name.replace("input_linear.weight", "experts.gate_up_proj")
        name = name.replace("output_linear.weight", "experts.down_proj")
        weights[name.replace("router.layer", "router")] = values
    save_file(weights, path)
    assert logit_error(tmp_path, "granitemoe") < FLOAT_ERROR


def test_nemotrons_experts_as_transformers_holds_them(tmp_path):
    path = tiny.write_model(tmp_path, "nemotron-h-moe") / "model.safetensors"
    weights = {name.replace("backbone.", "model."): values for name, values in load_file(path).items()}
    for first in [name for name in weights if ".experts.0." in name]:
        stack = [weights.pop(first.replace("experts.0", f"experts.{expert}")) for expert in range(8)]
        weights[first.replace("experts.0", "experts").removesuffix(".weight")] = np.stack(stack)
    save_file(weights, path)
    assert logit_error(tmp_path, "nemotron-h-moe") < FLOAT_ERROR


def test_older_nemotron_files_state_an_rms_epsilon_which_wins(tmp_path):
    keys = {"{arch}.attention.layer_norm_rms_epsilon": 0.003, "{arch}.attention.layer_norm_epsilon": 1.0}
    assert logit_error(write_gguf(tmp_path / "model.gguf", "nemotron-h", **keys), "nemotron-h") < FLOAT_ERROR


def test_a_single_groups_norm_as_llama_quantize_leaves_it(tmp_path):
    """It writes no axis of one before the last."""
    tensors = converted_tensors("granite4-h")
    norms = {name: data[0] for name, (data, _) in tensors.items() if "ssm_norm" in name}
    path = write_gguf(tmp_path / "model.gguf", "granite4-h", more_tensors=norms)
    assert norms and logit_error(path, "granite4-h") < FLOAT_ERROR


def exported_settings(folder):
    export(load_model(str(folder), "none"), folder / "out.gguf", lambda *_: None)
    return settings_of(gguf.GGUFReader(folder / "out.gguf"))


def test_a_dense_nemotron_is_written_with_no_count_of_experts(tmp_path):
    """Its config.json has transformers' default of 8, for which llama.cpp would look for routers."""
    assert not [key for key in exported_settings(tiny.write_model(tmp_path, "nemotron-h")) if "expert" in key]


def test_experts_with_neither_rope_nor_mamba_are_not_written(tmp_path):
    tiny.edit_json(tiny.write_model(tmp_path, "granite4-moe") / "config.json", position_embedding_type="nope")
    with pytest.raises(ModelError, match="neither RoPE nor Mamba"):
        exported_settings(tmp_path)


def test_step_limits_are_not_written(tmp_path):
    tiny.edit_json(tiny.write_model(tmp_path, "nemotron-h") / "config.json", time_step_limit=[0.0, 5.0])
    with pytest.raises(ModelError, match="GGUF cannot state the settings of its MambaScan"):
        exported_settings(tmp_path)


def test_mlp_layers_beside_expert_layers_are_not_written(tmp_path):
    shapes = tiny.families()["nemotron-h-odd"]["shapes"]
    usual_biases = {name: shape for name, shape in shapes.items() if not name.endswith("_proj.bias")}
    usual_biases["backbone.layers.0.mixer.conv1d.bias"] = [256]
    tiny.write_weights(tiny.write_model(tmp_path, "nemotron-h-odd"), usual_biases, "nemotron-h-odd")
    with pytest.raises(ModelError, match="GGUF cannot state both MLP layers and expert layers"):
        exported_settings(tmp_path)


@pytest.mark.parametrize(
    ("module", "shape", "cause"), [("out_proj", [64], "the bias"), ("conv1d", None, "a convolution with no")]
)
def test_biases_that_llama_cpp_cannot_run_are_not_written(tmp_path, module, shape, cause):
    shapes = tiny.families()["granite4-h"]["shapes"] | {f"model.layers.0.mamba.{module}.bias": shape}
    present = {name: shape for name, shape in shapes.items() if shape}
    tiny.write_weights(tiny.write_model(tmp_path, "granite4-h"), present, "granite4-h")
    tiny.edit_json(tmp_path / "config.json", mamba_conv_bias=module != "conv1d")
    with pytest.raises(ModelError, match=f"GGUF cannot state {cause}"):
        exported_settings(tmp_path)


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("granite4-h", {"layer_types": ["mamba", "attention"]}, "it has 3 layers, but the types of 2"),
        ("granite4-h", {"layer_types": ["mamba", "sliding_attention", "mamba"]}, "type sliding_attention"),
        ("granite4-h", {"layer_types": None, "num_hidden_layers": 10**9}, "it has 1,000,000,000 layers"),
        ("granite4-h", {"mamba_n_groups": 3}, "4 Mamba heads do not divide into 3 groups"),
        ("granite4-h", {"mamba_d_state": 32}, "in_proj.weight has shape [308, 64]"),
        ("granite4-h", {"hidden_act": "gelu"}, "activation gelu in a Mamba layer"),
        ("granite4-h", {"time_step_limit": [2, 1]}, "time_step_limit must be"),
        ("granite4-h", {"time_step_limit": [0, "inf"]}, "time_step_limit must be"),
        ("granitemoe", {"shared_intermediate_size": 96}, "missing tensor blk.0.ffn_up_shexp.weight"),
        ("nemotron-h", {"mamba_hidden_act": "gelu"}, "activation gelu in a Mamba layer"),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "M-*X"}, "layer type X"),
    ],
)
def test_a_setting_that_cannot_be_run_is_named(tmp_path, case, changes, cause):
    tiny.edit_json(tiny.write_model(tmp_path, case) / "config.json", **changes)
    with pytest.raises(ModelError, match=re.escape(cause)):
        load_model(str(tmp_path))
