"""Converts a table of pieces to a tokenizer.json, so that one library encodes for all formats.

It covers BPE over bytes or characters, SentencePiece's BPE and Unigram, and WordPiece.
"""

from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.tokenizer import charsmap
from octavo.model.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType

# These become added tokens, which are matched in the raw text before the algorithm runs.
_ADDED_TYPES = (PieceType.UNKNOWN, PieceType.CONTROL, PieceType.USER_DEFINED)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}
_PREPEND_FIRST_SPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


def adds_bos_by_default(table: PieceTable) -> bool:
    """Says whether this kind of tokenizer starts a text with a BOS, for a file that does not say."""
    pre_tokenizer = _pre_tokenizer_of(table)
    return table.algorithm == "llama" or bool(pre_tokenizer and pre_tokenizer.adds_bos)


def needs_bos(table: PieceTable) -> bool:
    """Says whether this kind of tokenizer starts a text with a BOS, whatever its file says."""
    pre_tokenizer = _pre_tokenizer_of(table)
    return bool(pre_tokenizer and pre_tokenizer.needs_bos)


def from_piece_table(table: PieceTable, source: Path) -> dict[str, Any]:
    """Returns the content of the tokenizer.json that encodes as the table does. Errors name `source`."""
    table = table.with_raw_spaces()
    ids = {}
    added_tokens = []
    for token, (piece, piece_type) in enumerate(zip(table.pieces, table.types, strict=True)):
        if piece_type != PieceType.UNUSED:
            ids[piece] = token
        if piece_type in _ADDED_TYPES and piece:
            added_tokens.append(
                {
                    "id": token,
                    "content": piece,
                    "special": piece_type != PieceType.USER_DEFINED,
                    "single_word": False,
                    "lstrip": False,
                    "normalized": False,
                    "rstrip": piece in table.strips_after,
                }
            )
    match table.algorithm:
        case "gpt2" | "gemma4":
            return {"added_tokens": added_tokens, **_bpe_by_merges(table, ids, source)}
        case "llama":
            return {"added_tokens": added_tokens, **_sentencepiece_bpe(table, ids)}
        case "t5":
            return {"added_tokens": added_tokens, **_unigram(table, source)}
        case "bert":
            return {"added_tokens": added_tokens, **_wordpiece(table, ids)}
    raise ModelError(
        source, f"unsupported tokenizer {table.algorithm}; give --tokenizer with a tokenizer.json"
    )


def pre_tokenizer_section(pre_tokenizer: PreTokenizer) -> dict[str, Any]:
    """Writes the "pre_tokenizer" section for BPE by merges."""
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    return {
        "type": "Sequence",
        "pretokenizers": [*splits, _BYTE_LEVEL] if pre_tokenizer.byte_level else splits,
    }


def _pre_tokenizer_of(table: PieceTable) -> PreTokenizer | None:
    return PRE_TOKENIZERS.get("gemma4" if table.algorithm == "gemma4" else table.pre_tokenizer or "default")


def _bpe_by_merges(table: PieceTable, ids: dict[str, int], source: Path) -> dict[str, Any]:
    pre_tokenizer = _pre_tokenizer_of(table)
    if pre_tokenizer is None:
        cause = f"unsupported pre-tokenizer {table.pre_tokenizer}; give --tokenizer with a tokenizer.json"
        raise ModelError(source, cause)
    merges = [
        (left, right)
        for left, _, right in (merge.partition(" ") for merge in table.merges)
        if left in ids and right in ids and left + right in ids
    ]
    if not merges:
        raise ModelError(source, "missing merges of the tokenizer")
    model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": pre_tokenizer.ignore_merges}
    if not pre_tokenizer.byte_level:
        model |= {"byte_fallback": True, "unk_token": _unknown_piece(table, ids)}
    splits = pre_tokenizer_section(pre_tokenizer)
    if table.prepend_scheme == "first" and not pre_tokenizer.byte_level:
        splits["pretokenizers"].insert(0, _PREPEND_FIRST_SPACE)
    elif table.prepend_scheme not in (None, "never"):
        raise ModelError(source, f"unsupported tokenizer: its prepend_scheme is {table.prepend_scheme:.40}")
    return {
        "normalizer": _bpe_normalizer(table, pre_tokenizer),
        "pre_tokenizer": splits,
        "model": model,
        "decoder": _BYTE_LEVEL if pre_tokenizer.byte_level else {"type": "ByteFallback"},
    }


def _bpe_normalizer(table: PieceTable, pre_tokenizer: PreTokenizer) -> dict[str, Any] | None:
    normalizers = [{"type": "NFC"}] if table.nfc else []
    if pre_tokenizer.lowercase:
        normalizers.append({"type": "Lowercase"})
    normalizers += [_replace(pattern, content) for pattern, content in pre_tokenizer.replacements]
    if pre_tokenizer.adds_space:
        normalizers += [_PREPEND_SPACE, _replace(r"\A▁(?=[▁\n])", "")]
    return {"type": "Sequence", "normalizers": normalizers} if normalizers else None


def _unknown_piece(table: PieceTable, ids: dict[str, int]) -> str | None:
    return next((piece for piece, token in ids.items() if table.types[token] == PieceType.UNKNOWN), None)


def _sentencepiece_bpe(table: PieceTable, ids: dict[str, int]) -> dict[str, Any]:
    # SentencePiece joins whichever pair makes the piece with the best score. So every way to cut a piece
    # into two others is a merge, and the merges go in order of that score.
    normal_tokens = [token for token in ids.values() if table.types[token] == PieceType.NORMAL]
    normal_tokens.sort(key=lambda token: -table.scores[token])
    merges = [
        (piece[:cut], piece[cut:])
        for piece in (table.pieces[token] for token in normal_tokens)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    add_prefix = [_PREPEND_SPACE] if table.add_space_prefix else []
    mark_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    unknown = _unknown_piece(table, ids)
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*add_prefix, mark_spaces]},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True, "unk_token": unknown},
        "decoder": {"type": "ByteFallback"},
    }


def _unigram(table: PieceTable, source: Path) -> dict[str, Any]:
    if PieceType.UNKNOWN not in table.types:
        raise ModelError(source, "damaged: the Unigram tokenizer has no unknown token")
    normalizers = [charsmap.normalizer_section(table.charsmap, source)] if table.charsmap else []
    if table.remove_extra_whitespaces:
        normalizers += [_replace(" {2,}", " "), _replace(r"\A | \z", "")]
    if table.add_space_prefix:
        normalizers.append(_PREPEND_SPACE)
    normalizers.append(_replace(" ", "▁"))
    # A piece's place is its id, so an unused one stays, with no text to match. It loses its score too, since
    # the lowest score sets the cost of an unknown character.
    vocab = [
        ("", 0.0) if piece_type == PieceType.UNUSED else (piece, score)
        for piece, piece_type, score in zip(table.pieces, table.types, table.scores, strict=True)
    ]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {
            "type": "Unigram",
            "vocab": vocab,
            "unk_id": table.types.index(PieceType.UNKNOWN),
            "byte_fallback": PieceType.BYTE in table.types,
        },
        "decoder": {"type": "ByteFallback"},
    }


def _replace(pattern: str, content: str) -> dict[str, Any]:
    """Writes the normalizer that replaces each match of a regex."""
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _wordpiece(table: PieceTable, ids: dict[str, int]) -> dict[str, Any]:
    def in_bert_notation(piece: str, token: int) -> str:
        if table.types[token] in _ADDED_TYPES:
            return piece
        return piece[1:] if piece.startswith("▁") else f"##{piece}"

    return {
        "normalizer": {
            "type": "BertNormalizer",
            "lowercase": table.lowercase,
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": table.strip_accents,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {in_bert_notation(piece, token): token for piece, token in ids.items()},
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
    }
