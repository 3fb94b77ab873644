"""The forms of Qwen3.5's files that no golden case has, and the settings that are refused."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo.model.errors import ModelError
from octavo.model.formats import read_checkpoint
from octavo.model.loader import load_model
from tests.support import gguf_files, tiny
from tests.support.backends import FLOAT_ERROR, logit_error
from tests.support.gguf_files import converted_tensors, write_gguf


def write_changed_gguf(path, monkeypatch, tensors, **keys):
    monkeypatch.setattr(gguf_files, "converted_tensors", lambda _: tensors)
    return write_gguf(path, "qwen3_5", **keys)


@pytest.mark.parametrize("case", ["qwen3_5-published", "qwen3_5_moe-published"])
def test_the_parts_that_are_not_loaded_are_named(tmp_path, case):
    (note,) = read_checkpoint(tiny.write_model(tmp_path, case)).notes
    assert "vision tower and draft head are not loaded" in note
    (note,) = read_checkpoint(write_gguf(tmp_path / "model.gguf", case)).notes
    assert "draft head is not loaded" in note


def test_a_gguf_of_ollama(tmp_path, monkeypatch):
    tensors = {
        name.replace("ssm_dt.bias", "ssm_dt"): each for name, each in converted_tensors("qwen3_5").items()
    }
    keys = {
        "{arch}.attention.recurrent_layers": None,
        "{arch}.attention.head_count_kv": [0, 2, 0],
        "{arch}.rope.dimension_sections": [3, 3, 2],
        "{arch}.ssm.v_head_reordered": True,
    }
    others = dict.fromkeys(["v.blk.0.attn_q.weight", "mtp.fc.weight"], np.zeros(3, np.float32))
    path = write_changed_gguf(tmp_path / "model.gguf", monkeypatch, tensors, more_tensors=others, **keys)
    assert logit_error(path, "qwen3_5") < FLOAT_ERROR


def test_a_gguf_with_fused_attention_projections(tmp_path, monkeypatch):
    tensors = converted_tensors("qwen3_5")
    parts, kinds = zip(*(tensors.pop(f"blk.1.attn_{part}.weight") for part in "qkv"), strict=True)
    tensors["blk.1.attn_qkv.weight"] = np.vstack(parts), kinds[0]
    assert (
        logit_error(write_changed_gguf(tmp_path / "model.gguf", monkeypatch, tensors), "qwen3_5")
        < FLOAT_ERROR
    )


def test_experts_in_stacks_as_they_are_published(tmp_path):
    path = tiny.write_model(tmp_path, "qwen3_5_moe") / "model.safetensors"
    weights = load_file(path)
    for layer in range(3):
        name = f"model.layers.{layer}.mlp.experts"
        gates, ups, downs = (
            np.stack([weights.pop(f"{name}.{expert}.{part}_proj.weight") for expert in range(5)])
            for part in ("gate", "up", "down")
        )
        weights[f"{name}.gate_up_proj"] = np.concatenate([gates, ups], axis=1)
        weights[f"{name}.down_proj"] = downs
    save_file(weights, path)
    assert logit_error(tmp_path, "qwen3_5_moe") < FLOAT_ERROR


def test_layers_follow_the_interval_where_no_list_names_them(tmp_path):
    tiny.edit_json(
        tiny.write_model(tmp_path, "qwen3_5") / "config.json", layer_types=None, full_attention_interval=2
    )
    keys = {"{arch}.attention.recurrent_layers": None, "{arch}.full_attention_interval": 2}
    for path in (tmp_path, write_gguf(tmp_path / "model.gguf", "qwen3_5", **keys)):
        assert logit_error(path, "qwen3_5") < FLOAT_ERROR


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"linear_num_key_heads": 4}, "6 value heads cannot share 4 key heads"),
        ({"linear_num_key_heads": 3}, "in_proj_qkv.weight"),
        ({"linear_key_head_dim": 1024}, "unsupported key head size 1024"),
        ({"linear_conv_kernel_dim": 4}, "conv1d.weight"),
        ({"layer_types": ["linear_attention"]}, "the types of 1 layers, but has 3"),
        ({"layer_types": ["sliding_attention"] * 3}, "unsupported layer type sliding_attention"),
        ({"hidden_act": "gelu"}, "unsupported activation gelu"),
    ],
)
def test_bad_configuration(tmp_path, changes, cause):
    tiny.edit_json(tiny.write_model(tmp_path, "qwen3_5") / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        load_model(str(tmp_path))


def test_a_gguf_whose_value_heads_are_in_another_order(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "qwen3_5", **{"{arch}.ssm.v_head_reordered": False})
    with pytest.raises(ModelError, match="value heads are not in"):
        load_model(str(path))
