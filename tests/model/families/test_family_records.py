"""All that is particular to a family is in its record."""

import re
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import octavo.model
from octavo.model.errors import ModelError
from octavo.model.families import FAMILIES
from octavo.model.families.family import HuggingFaceSpec
from octavo.model.formats import read_checkpoint
from octavo.model.formats.gguf.export import export
from octavo.model.loader import load_model
from tests.support import tiny
from tests.support.backends import FLOAT_ERROR, all_logits, logit_error
from tests.support.gguf_files import settings_of, write_gguf

MODEL = Path(octavo.model.__file__).parent
# The legacy formats are left out, since each of their files holds a Llama by definition.
GENERIC_FILES = [
    MODEL / "weights/checkpoint.py",
    *sorted(path for path in MODEL.glob("formats/**/*.py") if path.parent.name != "legacy"),
]
# These are programs, file formats and a kind of RoPE scaling.
OTHER_THINGS = re.compile(r'llama[._]cpp|llama2\.?c|Ollama|[Jj]lama|"llama3"|sentence_bert_config')
# GGUF names each tokenizer algorithm after a model, whichever family uses it.
ALGORITHMS = re.compile(r'"(gpt2|llama|bert|gemma4)"')
TOKENIZER_FILES = ("vocabulary.py", "sentencepiece.py")


@pytest.mark.parametrize("path", GENERIC_FILES, ids=lambda path: str(path.relative_to(MODEL)))
def test_the_formats_know_no_familys_name(path):
    text = OTHER_THINGS.sub("", path.read_text())
    if path.name in TOKENIZER_FILES:
        text = ALGORITHMS.sub("", text)
    names = [
        (family.name, family.model_type, family.gguf.architecture or family.name)
        for family in FAMILIES.values()
    ]
    stems = {re.match("[a-z]+", name.lower())[0] for each in names for name in each}
    stems.remove("embedding")  # which starts embedding_gemma2, and is a word of its own
    assert not stems & set(re.findall("[a-z]+", text.lower()))


def test_one_file_unwraps_a_multimodal_model():
    assert [path.name for path in MODEL.glob("**/*.py") if '"text_config"' in path.read_text()] == [
        "config.py"
    ]


def test_a_record_may_name_tensors_in_its_own_way(tmp_path, monkeypatch):
    names = {"mixer.out": "attn_output", "final_gain": "output_norm.weight"}  # the second is a bare parameter
    spec = HuggingFaceSpec(prefixes=("backbone",), tensor_names=names, ignored_tensors=(r"^mtp\.",))
    monkeypatch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], huggingface=spec))
    path = tiny.write_model(tmp_path) / "model.safetensors"
    weights = {"mtp.fc.weight": np.zeros(3, np.float32)}
    for name, values in load_file(path).items():
        name = name.replace("model.norm.weight", "model.final_gain").replace("self_attn.o_proj", "mixer.out")
        weights[name.replace("model.", "backbone.")] = values
    save_file(weights, path)
    assert logit_error(tmp_path, "llama") < FLOAT_ERROR


NARROW = {"intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def layers_may_differ(monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], per_layer_settings=tuple(NARROW)))


@pytest.mark.parametrize("layer", [0, 1])
def test_a_layer_may_have_sizes_of_its_own(tmp_path, layers_may_differ, layer):
    """A narrow layer computes what a whole one does if the columns that it lacks are zero."""
    whole = tiny.write_model(tmp_path / "whole")
    narrow = tiny.write_model(tmp_path / "narrow")
    tiny.edit_json(narrow / "config.json", per_layer_config={f"{layer:02}": NARROW})
    zeroed = load_file(whole / "model.safetensors")
    cut = dict(zeroed)
    kept = {"q_proj": 64, "k_proj": 32, "v_proj": 32, "o_proj": 64}
    for name, values in zeroed.items():
        if name.startswith(f"model.layers.{layer}.") and "_proj" in name:
            module = name.split(".")[-2]
            size = kept.get(module, NARROW["intermediate_size"])
            if module in ("o_proj", "down_proj"):
                cut[name] = values[:, :size].copy()
                values[:, size:] = 0
            else:
                cut[name] = values[:size]
    save_file(zeroed, whole / "model.safetensors")
    save_file(cut, narrow / "model.safetensors")
    written = tmp_path / "narrow.gguf"
    export(load_model(str(narrow), "none"), written, lambda *_: None)

    assert settings_of(gguf.GGUFReader(written))["llama.attention.head_count_kv"] == [[1, 2], [2, 1]][layer]
    expected, *others = (
        all_logits(load_model(str(path), "none", kv_type="f32").plan, tiny.tokens(20))
        for path in (whole, narrow, written)
    )
    assert all(np.abs(actual - expected).max() < FLOAT_ERROR * expected.std() for actual in others)


def test_only_the_settings_that_a_record_lists_may_differ(tmp_path, layers_may_differ):
    tiny.edit_json(tiny.write_model(tmp_path) / "config.json", per_layer_config={"1": {"hidden_act": "gelu"}})
    with pytest.raises(ModelError, match="unsupported: per_layer_config"):
        read_checkpoint(tmp_path)


def test_a_list_of_sizes_must_cover_the_layers(tmp_path, layers_may_differ):
    path = write_gguf(tmp_path / "model.gguf", **{"{arch}.feed_forward_length": [160, 128, 160]})
    with pytest.raises(ModelError, match="feed_forward_length does not have one entry for each layer"):
        read_checkpoint(path)
