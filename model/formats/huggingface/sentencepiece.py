"""SentencePiece's tokenizer.model. It is a protocol buffer, of which a few fields are needed."""

import struct
from collections.abc import Iterator
from pathlib import Path

from octavo.model.errors import ModelError
from octavo.model.formats.files import opened
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType

# The numbers of the fields: of the model, of a piece, of the trainer and of the normalizer.
_PIECE = 1
_TRAINER = 2
_NORMALIZER = 3
_TEXT = 1
_SCORE = 2
_TYPE = 3
_MODEL_TYPE = 3
_PRECOMPILED_CHARSMAP = 2
_ADD_DUMMY_PREFIX = 3

_BPE = 2  # a model type

# Wire types.
_VARINT = 0
_LENGTH_PREFIXED = 2
_FIXED_SIZES = {1: 8, 5: 4}


def read_table(path: Path) -> PieceTable:
    with opened(path) as file:
        data = file.read()
    try:
        fields = list(_fields(data))
        entries = [dict(_fields(value)) for number, value in fields if number == _PIECE]
        trainer = dict(_fields(dict(fields)[_TRAINER]))
        normalizer = dict(_fields(dict(fields)[_NORMALIZER]))
        table = PieceTable(
            "llama",
            pieces=[entry[_TEXT].decode() for entry in entries],
            types=[entry.get(_TYPE, bytes([PieceType.NORMAL]))[0] for entry in entries],
            scores=[struct.unpack("<f", entry.get(_SCORE, bytes(4)))[0] for entry in entries],
            add_space_prefix=normalizer.get(_ADD_DUMMY_PREFIX) != b"\0",
        )
    except (IndexError, KeyError, ValueError, struct.error):
        raise ModelError(path, "truncated, or not a SentencePiece model; use a tokenizer.json") from None
    if trainer.get(_MODEL_TYPE) != bytes([_BPE]) or normalizer.get(_PRECOMPILED_CHARSMAP):
        raise ModelError(path, "unsupported: not BPE, or it normalizes text; use a tokenizer.json")
    return table


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each field's number and bytes. An integer stays encoded, which below 128 is its one byte."""
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        wire_type = key & 7
        if wire_type == _LENGTH_PREFIXED:
            size, position = _varint(data, position)
        elif wire_type == _VARINT:
            size = _varint(data, position)[1] - position
        else:
            size = _FIXED_SIZES[wire_type]
        if position + size > len(data):
            raise IndexError
        yield key >> 3, data[position : position + size]
        position += size


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Decodes an integer, and also returns the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
    raise ValueError
