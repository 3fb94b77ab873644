"""BPE's pre-tokenizers, against the words that record_words.py took from llama.cpp."""

import json
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from octavo.model.errors import ModelError
from octavo.model.formats.gguf.vocabulary import read_vocabulary, vocabulary_keys
from octavo.model.tokenizer import Tokenizer
from octavo.model.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from octavo.model.tokenizer.to_piece_table import as_piece_table
from octavo.model.tokenizer.tokenizer_json import from_piece_table
from octavo.model.tokenizer.vocabulary import PieceType, Vocabulary
from octavo.model.weights.checkpoint import Config
from tests.model.tokenizer.record_words import TEXTS, WORDS
from tests.support import tiny

SOURCE = Path("model.gguf")
RECORDS = {name: record for record in json.loads(WORDS.read_text("utf-8")) for name in record["names"]}
CONTROLS = ["<bos>", "<eos>", "<turn|>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
MERGES = [("▁", "▁"), ("t", "h"), ("th", "e"), ("▁", "the"), ("\n", "\n"), ("e", "▁"), (",", "▁the")]
PIECES = [*CONTROLS, *BYTES, *"▁the,\né", *map("".join, MERGES)]
KEYS = {
    "model": "gpt2",
    "tokens": PIECES,
    "token_type": [
        int(
            PieceType.CONTROL if piece in CONTROLS else PieceType.BYTE if piece in BYTES else PieceType.NORMAL
        )
        for piece in PIECES
    ],
    "merges": [" ".join(merge) for merge in MERGES],
    "bos_token_id": 0,
    "eos_token_id": 1,
}
texts = st.lists(st.sampled_from(["the", "e", ",", " ", "\n", "é", "🦙", "<turn|>"]), max_size=10).map(
    "".join
)


def vocabulary_with(keys):
    values = {f"tokenizer.ggml.{key}": value for key, value in (KEYS | keys).items()}
    return read_vocabulary(Config(SOURCE, values))


def test_each_known_name_has_a_record():
    assert PRE_TOKENIZERS.keys() == RECORDS.keys()


@pytest.mark.parametrize("name", RECORDS)
def test_text_is_split_as_in_llama_cpp(name):
    vocabulary = vocabulary_with({"pre": name})
    encoder = tokenizers.Tokenizer.from_str(json.dumps(from_piece_table(vocabulary.definition, SOURCE)))
    for text, words in zip(TEXTS, RECORDS[name]["words"], strict=True):
        normalized = encoder.normalizer.normalize_str(text) if encoder.normalizer else text
        assert [word for word, _ in encoder.pre_tokenizer.pre_tokenize_str(normalized)] == words.split("‖")
    assert Tokenizer(vocabulary, len(PIECES)).adds_bos == RECORDS[name]["adds_bos"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "whitespace"}, "unsupported pre-tokenizer whitespace"),
        ({"pre": "domyn-small", "metaspace.prepend_scheme": "always"}, "prepend_scheme is always"),
    ],
)
def test_what_cannot_be_followed_is_refused(keys, cause):
    with pytest.raises(ModelError, match=cause):
        Tokenizer(vocabulary_with(keys), len(PIECES))


def over_characters():
    """A tokenizer that marks spaces and splits no words, as Gemma's tokenizer.json does."""
    ids = {piece: token for token, piece in enumerate(PIECES)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, MERGES, byte_fallback=True))
    made.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    made.add_special_tokens(CONTROLS)
    return made


def test_gemma_4_merges_characters_and_always_has_a_bos():
    tokenizer = Tokenizer(vocabulary_with({"model": "gemma4", "add_bos_token": False}), len(PIECES))
    original = over_characters()

    @given(texts)
    def check(text):
        ids = original.encode(text).ids
        assert tokenizer.encode(text) == [0, *ids]
        assert tokenizer.decode(ids) == text

    check()
    assert tokenizer.end_tokens == {1, 2}


def test_a_space_goes_before_only_the_first_text_if_the_file_says_so():
    vocabulary = vocabulary_with({"pre": "domyn-small", "metaspace.prepend_scheme": "first"})
    written = {key: value for key, value in vocabulary_keys(vocabulary).items() if value is not None}
    for each in (vocabulary, read_vocabulary(Config(SOURCE, written))):
        ids = Tokenizer(each, len(PIECES)).encode("the<turn|>the")
        assert [PIECES[token] for token in ids] == ["▁the", "<turn|>", "the"]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (r" ?[^(\s|.,!?…。，、।۔،)]+", "bloom"),
        # It differs from BLOOM's only where the short probe does not look.
        (r" ?[^(\s|.,!?…。，、।۔،)_]+", None),
    ],
)
def test_an_export_names_a_rare_pre_tokenizer_only_if_it_splits_alike(pattern, name):
    made = tiny.tokenizer()
    made.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    vocabulary = Vocabulary(SOURCE, json.loads(made.to_str()))
    if name:
        assert as_piece_table(vocabulary, tiny.VOCAB_SIZE).pre_tokenizer == name
    else:
        with pytest.raises(ModelError, match="GGUF has no tokenizer"):
            as_piece_table(vocabulary, tiny.VOCAB_SIZE)


def test_text_cannot_spell_gemma_4s_markers_though_its_files_leave_them_unmarked():
    keys = {
        "model": "gemma4",
        "tokens": [*PIECES, '<|"|>'],
        "token_type": [*KEYS["token_type"], int(PieceType.USER_DEFINED)],
    }
    tokenizer = Tokenizer(vocabulary_with(keys), len(PIECES) + 1)
    assert len(PIECES) in tokenizer.encode('<|"|>')
    assert len(PIECES) not in tokenizer.encode_escaped(tokenizer.escape('<|"|>'))
