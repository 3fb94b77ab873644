"""Writes the tokenizer.json that a table of pieces stands for, so one library encodes for all formats."""

from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.tokenizer.splitting import SPLITTINGS
from octavo.model.vocabulary import PieceTable, PieceType

_CUT_OUT_FIRST = (PieceType.UNKNOWN, PieceType.CONTROL, PieceType.USER_DEFINED)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def adds_bos(table: PieceTable) -> bool:
    """What holds if the file does not say."""
    splitting = SPLITTINGS.get(table.pre_tokenizer)
    return table.algorithm == "llama" or bool(splitting and splitting.adds_bos)


def to_definition(table: PieceTable, source: Path) -> dict[str, Any]:
    kinds = list(zip(table.pieces, table.types, strict=True))
    ids = {piece: token for token, (piece, kind) in enumerate(kinds) if kind != PieceType.UNUSED}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": token, "content": piece, "special": kind != PieceType.USER_DEFINED, **flags}
        for token, (piece, kind) in enumerate(kinds)
        if kind in _CUT_OUT_FIRST and piece
    ]
    match table.algorithm:
        case "gpt2":
            return {"added_tokens": added, **_byte_level(table, ids, source)}
        case "llama":
            return {"added_tokens": added, **_sentencepiece(table, ids)}
    raise ModelError(source, f"unsupported tokenizer {table.algorithm}; Octavo reads gpt2 and llama")


def _byte_level(table: PieceTable, ids: dict[str, int], source: Path) -> dict[str, Any]:
    splitting = SPLITTINGS.get(table.pre_tokenizer)
    if splitting is None:
        cause = (
            f"unsupported pre-tokenizer {table.pre_tokenizer}; use the model's Hugging Face folder instead"
        )
        raise ModelError(source, cause)
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    pairs = (merge.partition(" ")[::2] for merge in table.merges)
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    if not merges:
        raise ModelError(source, "missing merges of the tokenizer")
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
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
