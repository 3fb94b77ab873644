"""A model that cannot run is refused with one line that names the file and the cause."""

import os
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo.model.errors import ModelError
from octavo.model.families import FAMILIES
from octavo.model.loader import load_model
from tests.support import tiny
from tests.support.gguf_files import write_gguf


def refusal(path):
    with pytest.raises(ModelError) as raised:
        load_model(str(path))
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def folder(tmp_path):
    return tiny.write_model(tmp_path)


@pytest.mark.parametrize("name", ["./nothing", "/no/thing", "nothing.gguf", "not a hub name"])
def test_no_such_model(name):
    assert refusal(name).startswith(f"{name}: missing")


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_file(folder, file):
    (folder / file).unlink()
    assert refusal(folder).startswith(f"{folder / file}: missing")


def test_missing_shard(tmp_path):
    shard = tiny.write_model(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    shard.unlink()
    assert refusal(tmp_path).startswith(f"{shard}: missing")


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors", "model.gguf"])
def test_truncated_anywhere(folder, file):
    path = write_gguf(folder / file) if file.endswith("gguf") else folder / file
    size = path.stat().st_size
    for length in sorted({size - 40, *range(0, min(size, 9000), 211), 2, 6, 13}, reverse=True):
        os.truncate(path, length)
        assert refusal(path if file.endswith("gguf") else folder).startswith(f"{path}: truncated"), length


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba\n"}, r"unsupported architecture mamba\n"),
        ({"hidden_act": "relu9"}, "unsupported activation relu9"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "unsupported RoPE type dynamic"),
        ({"quantization_config": {"quant_method": "awq"}}, "unsupported quantization awq"),
        (
            {"model_type": "novel", "rope_scaling": [2], "id2label": {"0": 1}},
            "unsupported architecture novel",
        ),
        ({"layer_types": ["chunked_attention"] * 2}, "unsupported layer type chunked_attention"),
        ({"per_layer_config": {"1": {"head_dim": 64}}}, "unsupported: per_layer_config"),
        (
            {"architectures": ["LlamaForSequenceClassification"]},
            "LlamaForSequenceClassification is a classifier",
        ),
        ({"architectures": ["LlamaForTokenClassification"]}, "is a token classifier"),
        ({"is_causal": False}, "bidirectional"),
        ({"model_type": "qwen3"}, "missing tensor blk.0.attn_q_norm"),
        ({"hidden_size": None}, "missing setting hidden_size"),
        ({"hidden_size": "96"}, "hidden_size must be a positive integer"),
        ({"intermediate_size": 128}, "has shape [160, 96], but the configuration implies [128, 96]"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ({"num_hidden_layers": 10**9}, "missing tensor blk.2"),
        ({"num_hidden_layers": 1}, "no use for model.layers.1."),
        ({"tie_word_embeddings": False}, "missing tensor lm_head.weight"),
        (
            {"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}},
            "a list of 16 positive numbers",
        ),
    ],
)
def test_bad_configuration(folder, changes, cause):
    tiny.edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)


def test_an_unknown_architecture_is_named_with_the_page_that_lists_the_known_ones(folder):
    tiny.edit_json(folder / "config.json", model_type="novel")
    for path in (folder, write_gguf(folder / "model.gguf", **{"general.architecture": "novel"})):
        assert re.search(r"architecture novel; .* docs/models\.md$", refusal(path))
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    for family in FAMILIES.values():
        assert f"`{family.model_type}`" in page
        assert family.gguf.architecture is None or f"`{family.gguf.architecture}`" in page


def test_git_lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    assert "git lfs pull" in refusal(folder)


def test_pickled_weights(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pytorch_model.bin: unsupported: pickled" in refusal(folder)


def test_not_a_model(folder):
    assert "unsupported format" in refusal(folder / "config.json")
    assert "name the folder" in refusal(folder / "model.safetensors")


def test_unknown_pre_tokenizer(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", **{"tokenizer.ggml.pre": "novel"})
    assert refusal(path).startswith(f"{path}: unsupported pre-tokenizer novel")


TAGS = {"0": "O", "1": "B-PER", "2": "I-PER"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"architectures": ["BertForTokenClassification"]},
            "BertForTokenClassification is a token classifier",
        ),
        ({"architectures": ["BertForQuestionAnswering"]}, "is a question-answering model"),
        ({"architectures": ["BertForMultipleChoice"]}, "is a multiple-choice model"),
        ({"architectures": None, "id2label": TAGS}, "such as B-PER, are a token classifier's"),
        ({"architectures": ["BertNer"], "id2label": TAGS}, "are a token classifier's"),
    ],
)
def test_a_bert_for_another_task(tmp_path, changes, cause):
    tiny.edit_json(tiny.write_model(tmp_path, "bert-classifier") / "config.json", **changes)
    assert "unsupported" in (message := refusal(tmp_path)) and cause in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pad_token_id": None}, "damaged: pad_token_id must be a token's id, not None"),
        ({"pad_token_id": -1}, "damaged: pad_token_id must be a token's id, not -1"),
        ({"pad_token_id": 255}, "damaged: max_position_embeddings has no position after"),
        ({"pad_token_id": 300, "max_position_embeddings": 514}, "the configuration implies [213, 96]"),
    ],
)
def test_a_roberta_whose_positions_have_no_start(tmp_path, changes, cause):
    tiny.edit_json(tiny.write_model(tmp_path, "roberta") / "config.json", **changes)
    assert cause in refusal(tmp_path)


def test_a_classifier_of_texts_may_have_any_labels(tmp_path):
    tiny.edit_json(tiny.write_model(tmp_path, "bert-classifier") / "config.json", id2label=TAGS)
    assert load_model(str(tmp_path)).label_count == 3


def test_a_classifier_with_no_pooler(tmp_path):
    path = tiny.write_model(tmp_path, "bert-classifier") / "model.safetensors"
    save_file({name: values for name, values in load_file(path).items() if "pooler" not in name}, path)
    assert "unsupported: a classifier with no pooler" in refusal(tmp_path)


def test_an_adapter_beside_the_weights(folder):
    tiny.write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 8})
    assert refusal(folder).startswith(f"{folder / 'adapter_config.json'}: unsupported: the weights beside")


def test_a_scalar_is_no_damage(folder):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"logit_scale": np.ones((), np.float32)}, path)
    assert "unsupported: its architecture and configuration have no use for logit_scale" in refusal(folder)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"{arch}.attention.head_count_kv": [2, 0]}, "attention.head_count_kv differs from layer to layer"),
        ({"{arch}.feed_forward_length": [160, 320]}, "feed_forward_length differs from layer to layer"),
        ({"{arch}.attention.value_length": 16}, "32 elements in its keys and 16 in its values"),
        ({"general.architecture": "jamba", "jamba.attention.head_count_kv": [0, 2]}, "architecture jamba"),
        ({"general.architecture": "clip", "tokenizer.ggml.tokens": None}, "architecture clip"),
        ({"general.type": "adapter"}, "of type adapter"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"general.tags": [["a"], ["b"]]}, "an array of arrays"),
    ],
)
def test_a_sound_gguf_that_octavo_cannot_run_is_not_called_damaged(tmp_path, keys, cause):
    path = write_gguf(tmp_path / "model.gguf", "granite", **keys)
    assert (message := refusal(path)).startswith(f"{path}: unsupported") and cause in message


def test_olmo_3_is_not_run_as_olmo_2(tmp_path):
    """llama.cpp's converter gives both the architecture olmo2, and only the later one a window."""
    path = write_gguf(tmp_path / "model.gguf", "olmo2", **{"{arch}.attention.sliding_window": 4096})
    assert refusal(path).startswith(f"{path}: unsupported: an OLMo with a sliding window")


def test_a_ggml_file_of_gpt_2_is_not_called_damaged(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"lmgg" + struct.pack("<7I", 50257, 1024, 768, 12, 12, 1, 50257))
    assert refusal(path).startswith(f"{path}: unsupported")
