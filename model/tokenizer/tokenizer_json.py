"""Writes the tokenizer.json that a table of pieces stands for, so one library encodes for all formats."""

from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.tokenizer.pre_tokenizers import SPLITTINGS, Splitting
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType

_CUT_OUT_FIRST = (PieceType.UNKNOWN, PieceType.CONTROL, PieceType.USER_DEFINED)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def adds_bos(table: PieceTable) -> bool:
    """What holds if the file does not say."""
    splitting = SPLITTINGS.get(table.pre_tokenizer or "default")
    return table.algorithm == "llama" or bool(splitting and splitting.adds_bos)


def to_definition(table: PieceTable, source: Path) -> dict[str, Any]:
    table = table.regularized()
    kinds = list(zip(table.pieces, table.types, strict=True))
    ids = {piece: token for token, (piece, kind) in enumerate(kinds) if kind != PieceType.UNUSED}
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    added = [
        {"id": token, "content": piece, "special": kind != PieceType.USER_DEFINED, **flags}
        | {"rstrip": piece in table.strips_after}
        for token, (piece, kind) in enumerate(kinds)
        if kind in _CUT_OUT_FIRST and piece
    ]
    match table.algorithm:
        case "gpt2":
            return {"added_tokens": added, **_byte_level(table, ids, source)}
        case "llama":
            return {"added_tokens": added, **_sentencepiece(table, ids)}
        case "bert":
            return {"added_tokens": added, **_word_pieces(table, ids)}
    raise ModelError(
        source, f"unsupported tokenizer {table.algorithm}; give --tokenizer with a tokenizer.json"
    )


def _word_pieces(table: PieceTable, ids: dict[str, int]) -> dict[str, Any]:
    def word(piece: str, token: int) -> str:
        if table.types[token] in _CUT_OUT_FIRST:
            return piece
        return piece[1:] if piece.startswith("▁") else f"##{piece}"

    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": table.strip_accents}
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    return {
        "normalizer": {"type": "BertNormalizer", "lowercase": table.lowercase, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model | {"vocab": {word(piece, token): token for piece, token in ids.items()}},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
    }


def pre_tokenizer(splitting: Splitting) -> dict[str, Any]:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    return {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]}


def _byte_level(table: PieceTable, ids: dict[str, int], source: Path) -> dict[str, Any]:
    splitting = SPLITTINGS.get(table.pre_tokenizer or "default")
    if splitting is None:
        cause = f"unsupported pre-tokenizer {table.pre_tokenizer}; give --tokenizer with a tokenizer.json"
        raise ModelError(source, cause)
    pairs = (merge.partition(" ")[::2] for merge in table.merges)
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    if not merges:
        raise ModelError(source, "missing merges of the tokenizer")
    return {
        "normalizer": {"type": "NFC"} if table.nfc else None,
        "pre_tokenizer": pre_tokenizer(splitting),
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": splitting.whole_pieces},
        "decoder": _BYTE_LEVEL,
    }


def _sentencepiece(table: PieceTable, ids: dict[str, int]) -> dict[str, Any]:
    """SentencePiece joins whichever pair makes the piece with the best score, so every split is a merge."""
    normal = (token for token in ids.values() if table.types[token] == PieceType.NORMAL)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in (table.pieces[token] for token in sorted(normal, key=lambda token: -table.scores[token]))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    steps = [{"type": "Prepend", "prepend": "▁"}] if table.add_space_prefix else []
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    unknown = next((piece for piece, token in ids.items() if table.types[token] == PieceType.UNKNOWN), None)
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*steps, spaces]},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True, "unk_token": unknown},
        "decoder": {"type": "ByteFallback"},
    }
