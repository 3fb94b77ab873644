"""Each other format holds the same model as a Hugging Face folder does."""

import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece

from octavo.model.errors import ModelError
from octavo.model.formats.legacy import llama2c
from octavo.model.loader import load_model
from octavo.model.plan.passes.quantize import weight_types
from octavo.model.tokenizer import Tokenizer
from octavo.model.weights.types import Q8_0
from tests.support import gguf_files, old_files, tiny
from tests.support.backends import all_logits
from tests.support.gguf_files import write_gguf
from tests.support.real import PASSAGE, TEXTS

LLAMA_2 = Path(__file__).parents[4] / "shared/data/llama2c-tokenizer.bin"


def same_logits(path, folder):
    ours, theirs = (
        all_logits(load_model(str(each), "none").plan, tiny.tokens(20)) for each in (path, folder)
    )
    return np.array_equal(ours, theirs)


@pytest.mark.parametrize("kind", ["F16", "Q4_0", "Q4_1", "Q8_0"])
@pytest.mark.parametrize(
    ("magic", "version"), [(b"lmgg", 0), (b"fmgg", 1), (b"tjgg", 1), (b"tjgg", 2), (b"tjgg", 3)]
)
def test_legacy_ggml(tmp_path, magic, version, kind):
    path = old_files.write_ggml(tmp_path / "model", old_files.weights(), magic, version, kind)
    folder = old_files.write_folder(
        tmp_path, old_files.rounded(old_files.weights(), kind), 5e-6 if version == 3 else 1e-6
    )
    assert same_logits(path, folder)
    assert load_model(str(path)).tokenizer.encode("ab é") == [1, 264, 259, 3 + 0xC3, 3 + 0xA9]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("version", "hidden", "group"), [(0, 96, 0), (1, 96, 0), (2, 96, 64), (2, 43, 64), (2, 96, 16)]
)
def test_llama2c(tmp_path, version, hidden, group, tied):
    tensors = {name: v for name, v in old_files.weights(hidden).items() if name != "output" or not tied}
    path = old_files.write_llama2c(tmp_path / "stories", tensors, version, group)
    assert same_logits(path, old_files.write_folder(tmp_path, tensors, 1e-5))


@pytest.mark.parametrize("variant", ["earliest", "old", "current"])
def test_each_tokenizer_bin(tmp_path, variant):
    path = old_files.write_llama2c(tmp_path / "stories", old_files.weights(), 0)
    (tmp_path / "tokenizer.bin").unlink()
    with pytest.raises(ModelError, match=r"tokenizer\.bin: missing.*--tokenizer"):
        load_model(str(path))
    tokenizer = load_model(
        str(path), tokenizer=str(old_files.write_tokenizer_bin(tmp_path / "other", variant))
    ).tokenizer
    assert tokenizer.encode("ab é") == [1, 264, 259, 3 + 0xC3, 3 + 0xA9]
    assert tokenizer.decode([264, 259, 3 + 0xC3, 3 + 0xA9]) == "ab é"
    assert tokenizer.end_tokens == {1, 2}


@pytest.mark.skipif(not LLAMA_2.exists(), reason="llama2.c's tokenizer.bin is not in ../shared")
def test_the_vocabulary_of_llama_2():
    tokenizer = Tokenizer(llama2c.read_vocabulary(LLAMA_2), 32000)
    assert tokenizer.encode("I believe the meaning of life is") == [1, 306, 4658, 278, 6593, 310, 2834, 338]
    assert [tokenizer.encode(text) for text in ("", " a", "a\n🦙")] == [
        [1],
        [1, 29871, 263],
        [1, 263, 13, 243, 162, 169, 156],
    ]


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_jlama(tmp_path, kind):
    path = old_files.write_jlama(tmp_path / "jlama", old_files.weights(), kind)
    assert same_logits(
        path, old_files.write_folder(tmp_path, old_files.rounded(old_files.weights(), kind), 1e-5)
    )
    assert weight_types(load_model(str(path)).plan) == [kind]


def test_split_gguf(tmp_path, tiny_llama):
    write_gguf(tmp_path / "model.gguf", split=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    assert all(same_logits(path, tiny_llama) for path in (tmp_path, parts[0], parts[2]))
    parts[1].unlink()
    with pytest.raises(ModelError, match=f"{parts[1].name}: missing"):
        load_model(str(parts[0]))


def test_another_type_becomes_q8_0(tmp_path, monkeypatch):
    kind = gguf.GGMLQuantizationType.NVFP4
    name = "blk.0.attn_output.weight"
    raw = tiny.seeded(name).randint(0, 127, gguf.quant_shape_to_byte_shape((96, 128), kind), np.uint8)
    tensors = gguf_files.converted_tensors("llama") | {name: (raw, kind)}
    monkeypatch.setattr(gguf_files, "converted_tensors", lambda case: tensors)
    model = load_model(str(write_gguf(tmp_path / "model.gguf")))
    assert (weight_types(model.plan), model.checkpoint.notes) == (
        ["F32", "Q8_0"],
        ["NVFP4 weights are converted to Q8_0 at load."],
    )
    expected = Q8_0.decode(Q8_0.encode(gguf.dequantize(raw, kind)))
    assert np.array_equal(model.checkpoint.tensors[name].values(), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"user_defined_symbols": ["▁▁", "\n\n"], "add_dummy_prefix": False}],
    ids=["llama", "gemma"],
)
def test_a_folder_with_only_a_tokenizer_model(tmp_path, options):
    (tiny.write_model(tmp_path) / "tokenizer.json").unlink()
    tiny.write_sentencepiece(tmp_path, PASSAGE, **options)
    tiny.write_json(
        tmp_path / "tokenizer_config.json",
        {"added_tokens_decoder": {"300": {"content": "<|end|>", "special": True, "rstrip": True}}},
    )
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    tokenizer = load_model(str(tmp_path)).tokenizer
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert [tokenizer.encode(text, bos=False) for text in TEXTS] == original.encode(TEXTS)
    assert (tokenizer.encode("<|end|>\t", bos=False), tokenizer.chat_templates) == (
        [300],
        {"default": "one\ntwo"},
    )


def _header_of(kind, folder):
    """The model, the file to damage, and how much of it is header."""
    if kind in ("model.safetensors", "config.json"):
        return tiny.write_model(folder, "mixtral"), folder / kind, 900
    if kind == "jlama":
        return old_files.write_jlama(folder, old_files.weights(), "Q4_0"), folder / "model.safetensors", 900
    if kind == "tokenizer.model":
        (tiny.write_model(folder) / "tokenizer.json").unlink()
        return folder, tiny.write_sentencepiece(folder, PASSAGE), 4000
    if kind == "gguf":
        return write_gguf(folder / "model", kind="Q4_0"), folder / "model", 6500
    if kind == "ggml":
        return old_files.write_ggml(folder / "model", old_files.weights()), folder / "model", 3000
    path = old_files.write_llama2c(folder / "model", old_files.weights(), 2 if kind == "llama2c-2" else 0)
    return (path, folder / kind, 2000) if kind == "tokenizer.bin" else (path, path, 44)


@pytest.mark.parametrize(
    "kind",
    [
        "gguf",
        "ggml",
        "llama2c-0",
        "llama2c-2",
        "tokenizer.bin",
        "model.safetensors",
        "jlama",
        "config.json",
        "tokenizer.model",
    ],
)
def test_a_damaged_header_gives_a_clean_load_or_a_named_error(tmp_path, kind):
    model, path, length = _header_of(kind, tmp_path)
    original = path.read_bytes()
    rng = random.Random(kind)
    refused = 0
    for _ in range(150):
        at = rng.randrange(min(len(original), rng.choice([40, 600, length]), length))
        patch = rng.choice(
            [rng.randbytes(1), bytes([original[at] ^ 1]), b"\xff" * 4, bytes(4), b"\xff\xff\xff\x7f", b"9"]
        )
        path.write_bytes(original[:at] + patch + original[at + len(patch) :])
        try:
            loaded = load_model(str(model))
            loaded.tokenizer.encode("ab é")
            with np.errstate(all="ignore"):
                assert all(tensor.values().shape == tensor.shape for tensor in loaded.plan.tensors())
        except ModelError as error:
            assert str(error).startswith(str(tmp_path))
            refused += 1
    assert refused > 20
