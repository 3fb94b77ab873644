"""The bytes that each token stands for. A token may hold only a part of a character."""

import re
from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError

# Byte-level BPE writes printable Latin-1 as itself, and the other 68 bytes as U+0100 onwards.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {0x100 + i: byte for i, byte in enumerate(_UNPRINTABLE)}
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


def build_table(encoder: Any, definition: dict[str, Any], size: int, source: Path) -> list[bytes]:
    """Lists the bytes of each id below `size`. An id that the tokenizer lacks has none."""
    decoder = definition.get("decoder") or {}
    decoder_types = {step.get("type") for step in decoder.get("decoders", [decoder])}
    if "ByteLevel" in decoder_types:
        to_bytes = _from_byte_level
    elif decoder_types & {"Metaspace", "ByteFallback"}:
        to_bytes = _from_sentencepiece
    elif "WordPiece" in decoder_types:
        to_bytes = _from_wordpiece
    else:
        raise ModelError(source, f"unsupported tokenizer: its decoder is {decoder.get('type')}")
    table = [to_bytes(encoder.id_to_token(token) or "") for token in range(size)]
    for token, added in encoder.get_added_tokens_decoder().items():
        if token < size and (added.special or to_bytes is _from_byte_level):
            table[token] = added.content.encode()
    return table


def _from_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # added to the vocabulary as plain text
        return piece.encode()


def _from_wordpiece(piece: str) -> bytes:
    if piece.startswith("##"):
        return piece[2:].encode()
    return f" {piece}".encode() if piece else b""


def _from_sentencepiece(piece: str) -> bytes:
    if byte_fallback := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte_fallback[1])
    return piece.replace("▁", " ").encode()
