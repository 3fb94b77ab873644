from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.model.formats import gguf, gguf_file
from octavo.model.loader import load_model
from octavo.model.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.real import TEXTS

VOCABULARIES = Path(__file__).parents[3] / "shared/data/vocab"
FRAGMENTS = [
    *tiny.CONTROL_TOKENS,
    "<|",
    "<",
    "im_end|>",
    "|>",
    " the",
    " ",
    "\n",
    "é",
    "\ufdd0",
    "\ufdd1",
    "\ufdd2",
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return load_model(str(tiny_llama)).tokenizer


@pytest.mark.skipif(not VOCABULARIES.exists(), reason="llama.cpp's tokenizer test files are not in ../shared")
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "starcoder", "bert-bge"])
def test_the_cases_of_llama_cpp(name):
    (path,) = VOCABULARIES.glob(f"*{name}.gguf")
    metadata, _ = gguf_file.read_container(path)
    metadata.values["tokenizer.ggml.add_bos_token"] = False
    vocabulary = gguf.read_vocabulary(metadata)
    tokenizer = Tokenizer(vocabulary, len(vocabulary.definition.pieces))
    cases = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(cases, Path(f"{path}.out").read_text().splitlines(), strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text) == ids
        assert (
            name == "bert-bge"
            or tokenizer.spell(ids).decode() == " " * bool(text and tokenizer.adds_space_prefix) + text
        )


def test_a_gguf_has_the_tokenizer_of_its_source(tmp_path, tokenizer):
    converted = load_model(str(write_gguf(tmp_path / "model.gguf"))).tokenizer
    assert [converted.encode(text) for text in TEXTS] == [tiny.tokenizer().encode(text).ids for text in TEXTS]
    for fact in ("token_bytes", "control_tokens", "end_tokens", "bos", "roles", "chat_templates"):
        assert getattr(converted, fact) == getattr(tokenizer, fact)


@given(texts)
def test_a_prompt_may_spell_control_tokens(tokenizer, text):
    assert tokenizer.encode(text) == tiny.tokenizer().encode(text).ids


@given(st.lists(texts, max_size=3))
def test_escaped_texts_stay_text_however_they_are_joined(tokenizer, parts):
    plain = tiny.tokenizer()
    plain.encode_special_tokens = True
    joined = "".join(map(tokenizer.escape, parts))
    assert tokenizer.encode_escaped(f"{joined}<|im_end|>") == [*plain.encode("".join(parts)).ids, 2]


def test_an_end_token_ends_whatever_its_stated_type(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", **{"tokenizer.ggml.token_type": None})
    tokenizer = load_model(str(path)).tokenizer
    assert (tokenizer.end_tokens, tokenizer.encode("<|endoftext|>")) == ({0, 2}, [0])


def test_exactly_one_bos(tmp_path):
    tiny.edit_json(tiny.write_model(tmp_path) / "tokenizer_config.json", add_bos_token=True)
    tokenizer = load_model(str(tmp_path)).tokenizer
    assert (
        tokenizer.encode("a") == tokenizer.encode("<|endoftext|>a") == [0, *tiny.tokenizer().encode("a").ids]
    )
