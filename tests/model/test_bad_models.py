"""A model that cannot run is refused with one line that names the file and the cause."""

import os

import pytest

from octavo.model.errors import ModelError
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
