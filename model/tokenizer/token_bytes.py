"""The bytes that each token stands for. A token may hold only a part of a character."""

import re
from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError

# Byte-level BPE writes printable Latin-1 as itself, and the other 68 bytes as U+0100 onwards.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {0x100 + i: byte for i, byte in enumerate(_UNPRINTABLE)}
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


def table(encoder: Any, definition: dict[str, Any], size: int, source: Path) -> list[bytes]:
    """An id that the tokenizer lacks has no bytes."""
    decoder = definition.get("decoder") or {}
    steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
    if "ByteLevel" in steps:
        spell = _byte_level
    elif steps & {"Metaspace", "ByteFallback"}:
        spell = _sentencepiece
    elif "WordPiece" in steps:
        spell = _word_piece
    else:
        raise ModelError(source, f"unsupported tokenizer: its decoder is {decoder.get('type')}")
    spellings = [spell(encoder.id_to_token(token) or "") for token in range(size)]
    for token, added in encoder.get_added_tokens_decoder().items():
        if token < size and (added.special or spell is _byte_level):
            spellings[token] = added.content.encode()
    return spellings


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # added to the vocabulary as plain text
        return piece.encode()


def _word_piece(piece: str) -> bytes:
    return (piece[2:] if piece.startswith("##") else f" {piece}" if piece else "").encode()


def _sentencepiece(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
