"""Finds the table of pieces that stands for a tokenizer.json, by trying which one encodes as it does."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import tokenizers

from octavo.model.errors import ModelError
from octavo.model.tokenizer import tokenizer_json
from octavo.model.tokenizer.pre_tokenizers import SPLITTINGS
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType, Vocabulary, word_piece

# It tells apart every splitting: by contractions, case, digits, marks, punctuation and runs of spaces.
_TRIAL = "He'LL say it's 1234567 +=`x` camelCase HTTPServer,\n\n  नमस्ते /a//\n/b\t(東京)  \n 42 🦙"


def as_piece_table(vocabulary: Vocabulary, size: int) -> PieceTable:
    """With exactly `size` pieces, as llama.cpp demands."""
    definition = vocabulary.definition
    table = definition if isinstance(definition, PieceTable) else _equivalent(definition, vocabulary, size)
    table = vocabulary.with_ends_marked(table).regularized()
    more = range(len(table.pieces), size)
    return replace(
        table,
        pieces=table.pieces[:size] + [f"[PAD{token}]" for token in more],
        types=table.types[:size] + [PieceType.UNUSED] * len(more),
        scores=(table.scores + [0.0] * size)[:size],
    )


def _equivalent(definition: dict[str, Any], vocabulary: Vocabulary, size: int) -> PieceTable:
    original = tokenizers.Tokenizer.from_str(json.dumps(definition))
    original.no_truncation()
    original.no_padding()
    for table in _candidates(original, definition["model"], size):
        candidate = tokenizers.Tokenizer.from_str(
            json.dumps(tokenizer_json.to_definition(table, vocabulary.source))
        )
        if candidate.encode(_TRIAL).ids == original.encode(_TRIAL, add_special_tokens=False).ids:
            return table
    raise ModelError(vocabulary.source, "unsupported: GGUF has no tokenizer that encodes as this one does")


def _candidates(original: Any, model: dict[str, Any], size: int) -> Iterator[PieceTable]:
    pieces = [original.id_to_token(token) for token in range(size)]
    added = original.get_added_tokens_decoder()

    def kind(token: int, piece: str | None) -> int:
        if piece is None:
            return PieceType.UNUSED
        if piece == model.get("unk_token"):
            return PieceType.UNKNOWN
        if token in added:
            return PieceType.CONTROL if added[token].special else PieceType.USER_DEFINED
        return (
            PieceType.BYTE
            if model.get("byte_fallback") and piece[:3] + piece[5:] == "<0x>"
            else PieceType.NORMAL
        )

    types = [kind(token, piece) for token, piece in enumerate(pieces)]
    pieces = [piece or f"[PAD{token}]" for token, piece in enumerate(pieces)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ())]
    # The trial may not show what becomes of an accent, since a vocabulary need not have accented pieces.
    accented = original.normalizer.normalize_str("e\u0301") if original.normalizer else None
    if isinstance(original.model, tokenizers.models.WordPiece):
        pieces = [word_piece(p) if t == PieceType.NORMAL else p for p, t in zip(pieces, types, strict=True)]
        for lowercase in (True, False):
            yield PieceTable("bert", pieces, types, lowercase=lowercase, strip_accents=accented == "e")
    elif model.get("byte_fallback"):
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(piece, len(merges))) for piece in pieces]
        yield from (PieceTable("llama", pieces, types, scores, add_space_prefix=add) for add in (True, False))
    elif merges and original.pre_tokenizer:
        words = [word for word, _ in original.pre_tokenizer.pre_tokenize_str(_TRIAL)]
        for name, splitting in SPLITTINGS.items():
            parts = {
                "pre_tokenizer": tokenizer_json.pre_tokenizer(splitting),
                "model": {"vocab": {}, "merges": []},
            }
            splitter = tokenizers.Tokenizer.from_str(json.dumps(parts)).pre_tokenizer
            same_words = [word for word, _ in splitter.pre_tokenize_str(_TRIAL)] == words
            if same_words and splitting.whole_pieces == bool(model.get("ignore_merges")):
                yield PieceTable(
                    "gpt2",
                    pieces,
                    types,
                    merges=list(map(" ".join, merges)),
                    pre_tokenizer=name,
                    nfc=accented == "\u00e9",
                )
