"""Converts a tokenizer.json to GGUF's table of pieces, for export.

It tries each table that could be meant, and takes the first that encodes a probe text as the original does.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import tokenizers

from octavo.model.errors import ModelError
from octavo.model.tokenizer import charsmap, tokenizer_json
from octavo.model.tokenizer.pre_tokenizers import DISTINCT_PRE_TOKENIZERS
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType, Vocabulary, word_piece

_COMMON = ("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o", "falcon", "default")
# It tells apart the common pre-tokenizers: by contractions, case, digits, marks, punctuation and spaces.
_PROBE_TEXT = "He'LL say it's 1234567 +=`x` camelCase HTTPServer,\n\n  नमस्ते /a//\n/b\t(東京)  \n 42 🦙"
# The others differ in finer points, so one of them must also split this text as the original does.
_FINER_PROBE_TEXT = (
    f"{_PROBE_TEXT} a  1234 x²1000 Türkiye'de can'tX приветМир می\u200cخواهم a東京タワー한국어ㄅสวัสดี。\u3000"
    f"“b”!!\r\n \n{' ' * 11}c_d  "
)


def as_piece_table(vocabulary: Vocabulary, size: int) -> PieceTable:
    """Returns the vocabulary as a table, cut or padded to exactly `size` pieces, as llama.cpp demands."""
    table = vocabulary.definition
    if not isinstance(table, PieceTable):
        table = _equivalent_table(table, vocabulary, size)
    table = vocabulary.with_control_tokens_marked(table).with_raw_spaces()
    padding = range(len(table.pieces), size)
    return replace(
        table,
        pieces=table.pieces[:size] + [f"[PAD{token}]" for token in padding],
        types=table.types[:size] + [PieceType.UNUSED] * len(padding),
        scores=(table.scores + [0.0] * size)[:size],
    )


def _equivalent_table(definition: dict[str, Any], vocabulary: Vocabulary, size: int) -> PieceTable:
    original = _load(definition)
    original.no_truncation()
    original.no_padding()
    for table in _candidate_tables(original, definition, size):
        candidate = _load(tokenizer_json.from_piece_table(table, vocabulary.source))
        if candidate.encode(_PROBE_TEXT).ids == original.encode(_PROBE_TEXT, add_special_tokens=False).ids:
            return replace(table, pair_separator=_pair_separator(original))
    raise ModelError(vocabulary.source, "unsupported: GGUF has no tokenizer that encodes as this one does")


def _pair_separator(original: Any) -> int | None:
    """Returns the token between a pair's texts, if they are joined as in RoBERTa: `<s>A</s></s>B</s>`."""
    match original.encode("", "").ids:
        case [_, eos, separator, last] if eos == separator == last:
            return int(separator)
    return None


def _candidate_tables(original: Any, definition: dict[str, Any], size: int) -> Iterator[PieceTable]:
    """Yields the tables that may equal a tokenizer. `definition` is the content of its tokenizer.json."""
    model = definition["model"]
    pieces = [original.id_to_token(token) for token in range(size)]
    added = original.get_added_tokens_decoder()
    types = [_piece_type(piece, added.get(token), model) for token, piece in enumerate(pieces)]
    pieces = [piece or f"[PAD{token}]" for token, piece in enumerate(pieces)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ())]
    # The probe may not show what becomes of an accent, since a vocabulary need not have accented pieces.
    accented = original.normalizer.normalize_str("e\u0301") if original.normalizer else None
    if isinstance(original.model, tokenizers.models.WordPiece):
        pieces = [
            word_piece(piece) if piece_type == PieceType.NORMAL else piece
            for piece, piece_type in zip(pieces, types, strict=True)
        ]
        for lowercase in (True, False):
            yield PieceTable("bert", pieces, types, lowercase=lowercase, strip_accents=accented == "e")
    elif isinstance(original.model, tokenizers.models.Unigram):
        if model.get("unk_id") is None:
            return
        types[model["unk_id"]] = PieceType.UNKNOWN
        scores = ([float(score) for _, score in model["vocab"]] + [0.0] * size)[:size]
        rules = charsmap.charsmap_in(definition.get("normalizer"))
        table = PieceTable("t5", pieces, types, scores, charsmap=rules)
        for add_space_prefix, remove_extra in product((True, False), repeat=2):
            yield replace(table, add_space_prefix=add_space_prefix, remove_extra_whitespaces=remove_extra)
    elif model.get("byte_fallback"):
        # SentencePiece has scores in place of merges. A piece scores by the first merge that makes it.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(piece, len(merges))) for piece in pieces]
        for add_space_prefix in (True, False):
            yield PieceTable("llama", pieces, types, scores, add_space_prefix=add_space_prefix)
    elif merges and original.pre_tokenizer:
        for name in _matching_pre_tokenizers(original, ignore_merges=bool(model.get("ignore_merges"))):
            merge_lines = [" ".join(merge) for merge in merges]
            is_nfc = accented == "\u00e9"
            yield PieceTable("gpt2", pieces, types, merges=merge_lines, pre_tokenizer=name, nfc=is_nfc)


def _piece_type(piece: str | None, added_token: Any, model: dict[str, Any]) -> int:
    if piece is None:
        return PieceType.UNUSED
    if piece == model.get("unk_token"):
        return PieceType.UNKNOWN
    if added_token is not None:
        return PieceType.CONTROL if added_token.special else PieceType.USER_DEFINED
    if model.get("byte_fallback") and piece[:3] + piece[5:] == "<0x>":
        return PieceType.BYTE
    return PieceType.NORMAL


def _matching_pre_tokenizers(original: Any, *, ignore_merges: bool) -> Iterator[str]:
    """Yields the names of GGUF's pre-tokenizers that split the probe text as the original does."""
    for name, pre_tokenizer in DISTINCT_PRE_TOKENIZERS.items():
        # Words are compared before any normalizer, so they cannot vouch for one that changes the text.
        if pre_tokenizer.ignore_merges != ignore_merges or pre_tokenizer.replacements:
            continue
        text = _PROBE_TEXT if name in _COMMON else _FINER_PROBE_TEXT
        section = tokenizer_json.pre_tokenizer_section(pre_tokenizer)
        candidate = _load({"pre_tokenizer": section, "model": {"vocab": {}, "merges": []}})
        if _words(candidate, text) == _words(original, text):
            yield name


def _words(tokenizer: Any, text: str) -> list[str]:
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


def _load(definition: dict[str, Any]) -> Any:
    return tokenizers.Tokenizer.from_str(json.dumps(definition))
