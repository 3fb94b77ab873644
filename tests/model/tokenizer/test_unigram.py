"""Unigram from a GGUF, against the `sentencepiece` package that trained it."""

import io
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from octavo.model.errors import ModelError
from octavo.model.formats.gguf.export import export
from octavo.model.formats.gguf.vocabulary import read_vocabulary
from octavo.model.loader import load_model
from octavo.model.tokenizer import Tokenizer
from octavo.model.tokenizer.vocabulary import PieceType
from octavo.model.weights.checkpoint import Config
from tests.support import tiny

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog finds the other foxes.",
    "Über den Wolken, café 123 <s> a/b",
    "東京タワー привет мир",
]
FRAGMENTS = [
    "the",
    "fox",
    "es",
    " ",
    "   ",
    "\n",
    "\t",
    "\u3000",
    "ﬁ",
    "Ｔ",
    "①",
    "é",
    "東京",
    "ﾀ",
    "🦙",
    "ж",
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
UNK, BOS, EOS = range(3)


@cache
def trained(rule="nmt_nfkc", *, prefix=True, trims=True, byte_fallback=False):
    """A SentencePiece model, and the keys that llama.cpp's converter would write for it."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        vocab_size=400,
        hard_vocab_limit=False,
        normalization_rule_name=rule,
        add_dummy_prefix=prefix,
        remove_extra_whitespaces=trims,
        byte_fallback=byte_fallback,
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    ids = range(model.vocab_size())
    types = [PieceType.BYTE if model.is_byte(token) else PieceType.NORMAL for token in ids]
    types[:3] = PieceType.UNKNOWN, PieceType.CONTROL, PieceType.CONTROL
    return model, {
        "model": "t5",
        "tokens": [model.id_to_piece(token) for token in ids],
        "scores": [model.get_score(token) for token in ids],
        "token_type": list(map(int, types)),
        "add_space_prefix": prefix,
        "remove_extra_whitespaces": trims,
        "precompiled_charsmap": [] if rule == "identity" else list(charsmap_of(file.getvalue(), rule)),
        "unknown_token_id": UNK,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }


def charsmap_of(proto, rule):
    """It follows the rule's name in the protocol buffer, after a byte of key and three of length."""
    start = proto.rindex(rule.encode()) + len(rule) + 4
    size = sum((byte & 127) << 7 * place for place, byte in enumerate(proto[start - 3 : start]))
    return proto[start : start + size]


def from_keys(keys):
    metadata = Config(Path("model.gguf"), {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    return Tokenizer(read_vocabulary(metadata), len(keys["tokens"]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefix": False},
        {"trims": False},
        {"rule": "identity"},
        {"rule": "identity", "byte_fallback": True},
    ],
    ids=str,
)
def test_it_encodes_as_sentencepiece_does(options):
    model, keys = trained(**options)
    tokenizer = from_keys(keys)

    @given(texts)
    def check(text):
        assert tokenizer.encode(text) == model.encode(text)

    check()
    assert tokenizer.decode(model.encode(CORPUS[2])) == CORPUS[2]


def test_a_text_cannot_spell_a_control_token():
    model, keys = trained()
    tokenizer = from_keys(keys)
    text = "the <s>fox</s> ＜s＞ <unk>"
    assert tokenizer.encode_for_pooling(text).ids == [*model.encode(text), EOS]
    assert tokenizer.encode("<s>fox</s>") == [BOS, *model.encode("fox"), EOS]


def test_an_unused_piece_is_never_chosen():
    model, keys = trained()
    unused = {"tokens": "▁dog▁fox", "scores": 0.0, "token_type": int(PieceType.UNUSED)}
    tokenizer = from_keys(keys | {key: [*keys[key], value] for key, value in unused.items()})
    assert tokenizer.encode("dog fox") == model.encode("dog fox")


def test_a_pair_is_joined_as_in_roberta():
    model, keys = trained()
    tokenizer = from_keys(keys | {"add_bos_token": True, "add_sep_token": True})
    expected = [BOS, *model.encode("fox"), EOS, EOS, *model.encode("dog"), EOS]
    framed = tokenizer.encode_for_pooling("fox", "dog")
    assert (framed.ids, framed.second_start) == (expected, None)


def test_a_charsmap_may_be_stored_as_signed_bytes():
    model, keys = trained()
    signed = [byte - 256 if byte > 127 else byte for byte in keys["precompiled_charsmap"]]
    assert from_keys(keys | {"precompiled_charsmap": signed}).encode("Ｔhe") == model.encode("The")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:3],
        lambda data: data[:1000],
        lambda data: data[:-1000],
        lambda data: [*data[:4], 0, 0, 0xFF, 0x7F, *data[8:]],
    ],
    ids=["no size", "part of the trie", "part of the texts", "a wild link"],
)
def test_a_damaged_charsmap_is_refused(damage):
    _, keys = trained()
    with pytest.raises(ModelError, match=r"damaged: .* charsmap"):
        from_keys(keys | {"precompiled_charsmap": damage(keys["precompiled_charsmap"])})


def test_a_table_with_no_unknown_token_is_refused():
    _, keys = trained()
    with pytest.raises(ModelError, match="no unknown token"):
        from_keys(keys | {"token_type": [1] * len(keys["tokens"])})


def write_folder(folder, rule):
    """A model whose tokenizer.json is laid out as XLM-RoBERTa's is."""
    _, keys = trained(rule)
    vocab = list(zip(keys["tokens"], keys["scores"], strict=True))
    made = tokenizers.Tokenizer(tokenizers.models.Unigram(vocab, UNK, False))
    made.add_special_tokens(keys["tokens"][:3])
    if keys["precompiled_charsmap"]:
        made.normalizer = tokenizers.normalizers.Precompiled(bytes(keys["precompiled_charsmap"]))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    made.decoder = tokenizers.decoders.Metaspace()
    made.post_processor = tokenizers.processors.RobertaProcessing(("</s>", EOS), ("<s>", BOS))
    made.save(str(tiny.write_model(folder) / "tokenizer.json"))
    tiny.write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})
    return made


@pytest.mark.parametrize("rule", ["identity", "nmt_nfkc"])
def test_a_tokenizer_json_is_written_to_a_gguf(tmp_path, rule):
    made = write_folder(tmp_path, rule)
    model = load_model(str(tmp_path))
    export(model, tmp_path / "out.gguf", lambda *_: None)
    for tokenizer in (model.tokenizer, load_model(str(tmp_path / "out.gguf")).tokenizer):
        assert tokenizer.encode_for_pooling("Ｔhe fox", "東京")[0] == made.encode("Ｔhe fox", "東京").ids
        assert tokenizer.encode_for_pooling("a</s>")[0].count(EOS) == 1
