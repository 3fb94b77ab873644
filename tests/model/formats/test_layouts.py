"""The layouts of published checkpoints: wrappers, other parts, stacks of experts and FP8."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo.model.errors import ModelError
from octavo.model.formats import read_checkpoint
from octavo.model.formats.huggingface.fp8 import E4M3
from octavo.model.loader import load_model
from octavo.model.plan.passes.quantize import weight_types
from tests.support import tiny
from tests.support.backends import FLOAT_ERROR, logit_error
from tests.support.gguf_files import write_gguf

UNREAD = np.zeros(3, np.int64)  # of a type that no reader takes


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path)
    return folder


def wrapped(folder, case, model_type, **outer):
    path = tiny.write_model(folder, case) / "config.json"
    tiny.write_json(path, {"model_type": model_type, "text_config": json.loads(path.read_text()), **outer})
    return folder


@pytest.mark.parametrize(
    ("names", "parts"),
    [
        (["model.visual.blocks.0.attn.qkv.weight"], "vision tower is"),
        (["mtp.fc.weight", "vision_tower.patch.weight"], "vision tower and draft head are"),
        (
            ["model.audio_tower.x", "model.embed_vision.x", "model.mtp.x"],
            "vision tower, audio tower and draft head are",
        ),
    ],
)
def test_safetensors_with_other_parts_load_their_text_model(tmp_path, names, parts):
    def nest(weights):
        nested = {name.replace("model.", "model.language_model."): each for name, each in weights.items()}
        return nested | dict.fromkeys(names, UNREAD)

    edit_weights(wrapped(tmp_path, "gemma3", "gemma3"), nest)
    assert logit_error(tmp_path, "gemma3") < FLOAT_ERROR
    assert read_checkpoint(tmp_path).notes == [f"Octavo runs the text model alone. Its {parts} not loaded."]


@pytest.mark.parametrize(
    ("name", "keys", "part"),
    [
        ("v.blk.0.attn_q.weight", {}, "vision tower"),
        ("mm.a.fc.weight", {}, "audio tower"),
        ("mtp.fc.weight", {}, "draft head"),
        (
            "blk.2.nextn.eh_proj.weight",
            {
                "{arch}.block_count": 3,
                "{arch}.nextn_predict_layers": 1,
                "{arch}.attention.head_count_kv": [2, 2, 1],
            },
            "draft head",
        ),
    ],
)
def test_a_gguf_with_other_parts_loads_its_text_model(tmp_path, name, keys, part):
    path = write_gguf(tmp_path / "model.gguf", more_tensors={name: np.ones(3, np.float32)}, **keys)
    assert logit_error(path, "llama") < FLOAT_ERROR
    assert read_checkpoint(path).notes == [f"Octavo runs the text model alone. Its {part} is not loaded."]


def test_a_draft_head_alone_is_refused(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", **{"{arch}.nextn_predict_layers": 2})
    with pytest.raises(ModelError, match="unsupported: 2 of its 2 layers are a draft head"):
        read_checkpoint(path)


def test_a_wrapper_takes_only_its_own_text_models(tmp_path):
    with pytest.raises(ModelError, match="unsupported architecture gemma3 around qwen3;"):
        read_checkpoint(wrapped(tmp_path, "qwen3", "gemma3"))


def test_a_wrapper_may_tie_the_head_of_a_text_model_that_does_not(tmp_path):
    path = wrapped(tmp_path, "gemma3", "gemma3", tie_word_embeddings=True) / "config.json"
    tiny.edit_json(path, text_config=tiny.families()["gemma3"]["config"] | {"tie_word_embeddings": False})
    assert logit_error(tmp_path, "gemma3") < FLOAT_ERROR


def stack_experts(weights, count=5):
    """Lays Qwen3-MoE's experts out as transformers holds them in memory."""
    for experts in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        gate, up, down = (
            np.stack([weights.pop(f"{experts}.{expert}.{part}_proj.weight") for expert in range(5)])[:count]
            for part in ("gate", "up", "down")
        )
        weights[f"{experts}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        weights[f"{experts}.down_proj"] = down
    return weights


def test_experts_may_be_stacked_and_fused(tmp_path):
    edit_weights(tiny.write_model(tmp_path, "qwen3-moe"), stack_experts)
    assert logit_error(tmp_path, "qwen3-moe") < FLOAT_ERROR


def test_a_stack_must_have_every_expert(tmp_path):
    edit_weights(tiny.write_model(tmp_path, "qwen3-moe"), lambda weights: stack_experts(weights, count=4))
    with pytest.raises(ModelError, match=r"damaged: .* has shape \[4, .*no stack of 5 experts"):
        read_checkpoint(tmp_path)


def test_every_byte_of_fp8_has_its_value():
    codes = np.arange(256, dtype=np.uint8)[None]
    np.testing.assert_array_equal(E4M3.decode(codes), codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32))


def write_fp8(folder, block, edit=lambda weights: weights):
    """Rounds a model's projections to FP8. Returns what they then are, by name."""
    rounded = {}

    def quantize(weights):
        weights = stack_experts(weights)
        for name in [name for name in weights if "_proj" in name]:
            *stack, rows, columns = weights[name].shape
            height, width = block or (rows, columns)
            scales = tiny.seeded(name).uniform(0.01, 0.02, (*stack, -(-rows // height), -(-columns // width)))
            scales = scales.astype(np.float32)
            factors = scales.repeat(height, -2).repeat(width, -1)[..., :rows, :columns]
            weights[name] = (weights[name] / factors).astype(ml_dtypes.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scales if block or stack else scales.reshape(())
            weights[f"{name.removesuffix('.weight')}.activation_scale"] = np.ones((), np.float32)
            rounded[name] = weights[name].astype(np.float32) * factors
        return edit(weights)

    edit_weights(tiny.write_model(folder, "qwen3-moe"), quantize)
    quantization = {"quant_method": "fp8", "weight_block_size": block}
    tiny.edit_json(folder / "config.json", quantization_config=quantization)
    return rounded


@pytest.mark.parametrize("block", [None, [48, 64]])
def test_fp8_weights_are_multiplied_by_their_scales(tmp_path, block):
    rounded = write_fp8(tmp_path, block)
    model = load_model(str(tmp_path))
    tensors = model.checkpoint.tensors
    queries = rounded["model.layers.1.self_attn.q_proj.weight"]
    assert np.array_equal(tensors["blk.1.attn_q.weight"].values(), queries)
    ups = rounded["model.layers.0.mlp.experts.gate_up_proj"][:, 64:]
    assert np.array_equal(tensors["blk.0.ffn_up.3.weight"].values(), ups[3])
    assert weight_types(model.plan) == ["Q8_0", "F16"]
    assert model.checkpoint.notes == ["FP8 weights are dequantized at load."]


SCALES = "model.layers.0.self_attn.q_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda weights: {k: v for k, v in weights.items() if k != SCALES}, f"missing tensor {SCALES}"),
        (lambda weights: weights | {SCALES: weights[SCALES].T.copy()}, r"has F32 scales of shape \[2, 3\]"),
        (lambda weights: weights | {SCALES: weights[SCALES].astype(np.uint8)}, "has U8 scales"),
    ],
)
def test_fp8_with_wrong_scales_is_refused(tmp_path, edit, cause):
    write_fp8(tmp_path, [48, 64], edit)
    with pytest.raises(ModelError, match=cause):
        read_checkpoint(tmp_path)


def test_fp8_that_no_configuration_announces_is_refused(tmp_path):
    write_fp8(tmp_path, None)
    tiny.edit_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(ModelError, match="unsupported type F8_E4M3 of tensor"):
        read_checkpoint(tmp_path)
