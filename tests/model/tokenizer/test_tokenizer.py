from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, BertWordPieceTokenizer, normalizers

from octavo.model.formats.gguf.container import read_container
from octavo.model.formats.gguf.export import export
from octavo.model.formats.gguf.vocabulary import read_vocabulary
from octavo.model.loader import load_model
from octavo.model.tokenizer import Tokenizer
from octavo.model.tokenizer.vocabulary import PieceType
from tests.support import tiny
from tests.support.gguf_files import AS_OCTAVO_0_1, vocabulary_keys, write_gguf
from tests.support.real import TEXTS

VOCABULARIES = Path(__file__).parents[4] / "shared/data/vocab"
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
    metadata, _ = read_container(path)
    metadata.values["tokenizer.ggml.add_bos_token"] = False
    vocabulary = read_vocabulary(metadata)
    tokenizer = Tokenizer(vocabulary, len(vocabulary.definition.pieces))
    cases = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(cases, Path(f"{path}.out").read_text().splitlines(), strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text) == ids
        prefix = " " if text and tokenizer.adds_space_prefix else ""
        assert name == "bert-bge" or tokenizer.to_bytes(ids).decode() == prefix + text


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


ADDED = 266  # the id of the first token that is added to the small tokenizer


def folder_with(folder, *spellings, special=False):
    made = tiny.tokenizer()
    made.add_tokens([AddedToken(spelling, special=special, normalized=False) for spelling in spellings])
    made.save(str(tiny.write_model(folder) / "tokenizer.json"))
    return folder


def with_its_gguf(source):
    """The tokenizer of a model, and that of the file that `octavo quantize` makes of it."""
    model = load_model(str(source))
    path = (source if source.is_dir() else source.parent) / "out.gguf"
    export(model, path, lambda *_: None)
    return [model.tokenizer, load_model(str(path)).tokenizer]


@pytest.mark.parametrize("spelling", ["</s>", "<eos>", "<EOT>"])
def test_added_text_that_looks_like_an_end_token_is_text(tmp_path, spelling):
    for tokenizer in with_its_gguf(folder_with(tmp_path, spelling)):
        assert tokenizer.end_tokens == {0, 2}
        assert ADDED not in tokenizer.control_tokens
        assert tokenizer.encode_fragment(spelling) == [ADDED]


@pytest.mark.parametrize(
    ("spelling", "special", "file", "changes"),
    [
        ("</s>", True, "config.json", {}),
        ("<|eot_id|>", False, "config.json", {}),
        ("</s>", False, "config.json", {"eos_token_id": [2, ADDED]}),
        ("</s>", False, "config.json", {"text_config": {"eos_token_id": ADDED}}),
        ("</s>", False, "tokenizer_config.json", {"eos_token": "</s>"}),
        ("<end_of_turn>", False, "tokenizer_config.json", {"chat_template": "{{ messages }}<end_of_turn>"}),
    ],
)
def test_a_token_that_the_model_marks_or_names_does_end(tmp_path, spelling, special, file, changes):
    tiny.edit_json(folder_with(tmp_path, spelling, special=special) / file, **changes)
    assert [each.end_tokens for each in with_its_gguf(tmp_path)] == [{0, 2, ADDED}] * 2


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<turn|>", "<|tool_response>"], ["<|turn>", "<tool_call|>", "<tool_response|>", "<channel|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>", "<|channel|>", "<|message|>"]),
        (["<|end|>"], ["<|user|>"]),
    ],
    ids=["Gemma 4", "gpt-oss", "Phi-3"],
)
def test_a_turn_ends_where_llama_cpp_ends_it(tmp_path, ends, others):
    """No file lists these tokens. llama.cpp's converter makes those that mark a call user-defined."""
    types = {
        piece: PieceType.USER_DEFINED if "tool" in piece else PieceType.CONTROL for piece in ends + others
    }
    converted = load_model(str(write_gguf(tmp_path / "model.gguf", **vocabulary_keys(types)))).tokenizer
    for tokenizer in (converted, *with_its_gguf(folder_with(tmp_path, *types, special=True))):
        assert tokenizer.end_tokens == {0, 2, *range(ADDED, ADDED + len(ends))}


def test_the_end_of_a_harmony_channel_goes_on_though_a_gguf_lists_it(tmp_path):
    keys = vocabulary_keys(dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], PieceType.CONTROL))
    path = write_gguf(tmp_path / "model.gguf", **keys, **{"tokenizer.ggml.eot_token_id": ADDED})
    assert load_model(str(path)).tokenizer.end_tokens == {0, 2, ADDED + 1, ADDED + 2}


def test_a_gguf_keeps_more_end_tokens_than_llama_cpp_has_keys_for(tmp_path):
    tiny.edit_json(tiny.write_model(tmp_path) / "config.json", eos_token_id=[2, 10, 11, 12, 13])
    assert [each.end_tokens for each in with_its_gguf(tmp_path)] == [{0, 2, 10, 11, 12, 13}] * 2


@pytest.mark.parametrize("kind", [PieceType.NORMAL, PieceType.USER_DEFINED])
def test_an_html_tag_in_a_gguf_is_text(tmp_path, kind):
    """Qwen's is a normal piece, and Gemma's is user-defined."""
    tokenizer = load_model(
        str(write_gguf(tmp_path / "model.gguf", **vocabulary_keys({"</s>": kind})))
    ).tokenizer
    assert tokenizer.end_tokens == {0, 2}
    assert ADDED not in tokenizer.control_tokens


@pytest.mark.parametrize(("opener", "ends"), [(PieceType.USER_DEFINED, False), (PieceType.CONTROL, True)])
def test_an_html_tag_that_octavo_0_1_wrote_as_an_end_token(tmp_path, opener, ends):
    keys = vocabulary_keys({"</s>": PieceType.CONTROL, "<s>": opener}) | {
        "tokenizer.ggml.eom_token_id": ADDED
    }
    tokenizer = load_model(str(write_gguf(tmp_path / "model.gguf", **keys, **AS_OCTAVO_0_1))).tokenizer
    assert (ADDED in tokenizer.end_tokens) == (ADDED in tokenizer.control_tokens) == ends


def test_a_gguf_that_names_no_pre_tokenizer_says_so(tmp_path, tiny_llama):
    path = write_gguf(tmp_path / "model.gguf", **{"tokenizer.ggml.pre": None})
    export(load_model(str(path)), tmp_path / "out.gguf", lambda *_: None)
    for model in (
        load_model(str(path)).limited_to(32),
        load_model(str(tmp_path / "out.gguf")),
        load_model(str(tiny_llama), tokenizer=str(path)),
    ):
        (note,) = model.checkpoint.notes
        assert "tokenizer.ggml.pre" in note
    assert load_model(str(path), tokenizer=str(tiny_llama)).checkpoint.notes == []


def test_a_gguf_composes_accents_if_its_source_does(tmp_path):
    """As Qwen's tokenizer does."""
    made = tiny.tokenizer()
    made.normalizer = normalizers.NFC()
    made.save(str(tiny.write_model(tmp_path) / "tokenizer.json"))
    converted = write_gguf(tmp_path / "model.gguf", **{"tokenizer.ggml.normalizer.nfc": True})
    for tokenizer in (*with_its_gguf(tmp_path), load_model(str(converted)).tokenizer):
        assert tokenizer.encode("e\u0301") == made.encode("\u00e9").ids


@pytest.mark.parametrize("file", ["vocab.txt", "tokenizer.json"])
@pytest.mark.parametrize("strip_accents", [None, False])
def test_word_pieces_keep_accents_if_told_to(tmp_path, file, strip_accents):
    (tiny.write_model(tmp_path, "bert") / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ne\né\n", "utf-8")
    settings = {"cls_token": "[CLS]", "sep_token": "[SEP]", "strip_accents": strip_accents}
    tiny.write_json(tmp_path / "tokenizer_config.json", settings)
    original = BertWordPieceTokenizer(str(tmp_path / "vocab.txt"), strip_accents=strip_accents)
    if file == "tokenizer.json":
        original.save(str(tmp_path / file))
    for tokenizer in with_its_gguf(tmp_path):
        assert tokenizer.encode("É", bos=False) == original.encode("É", add_special_tokens=False).ids


def test_which_file_gives_the_chat_template(tmp_path):
    def templates():
        return load_model(str(tmp_path)).tokenizer.chat_templates

    tiny.write_json(tiny.write_model(tmp_path) / "chat_template.json", {})
    assert templates() == {"default": tiny.CHATML}
    tiny.write_json(tmp_path / "chat_template.json", {"chat_template": "json"})
    assert templates() == {"default": "json"}
    (tmp_path / "chat_template.jinja").write_text("jinja")
    assert templates() == {"default": "jinja"}
