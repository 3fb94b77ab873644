"""SentencePiece's tokenizer.model. It is a protocol buffer, of which a few fields are needed."""

import struct
from collections.abc import Iterator
from pathlib import Path

from octavo.model.errors import ModelError
from octavo.model.formats.files import opened
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # fields of the model
_BPE = 2


def read_table(path: Path) -> PieceTable:
    with opened(path) as file:
        data = file.read()
    try:
        fields = list(_fields(data))
        entries = [dict(_fields(value)) for number, value in fields if number == _PIECE]
        trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (_TRAINER, _NORMALIZER))
        table = PieceTable(
            "llama",
            pieces=[entry[1].decode() for entry in entries],
            types=[entry.get(3, bytes([PieceType.NORMAL]))[0] for entry in entries],
            scores=[struct.unpack("<f", entry.get(2, bytes(4)))[0] for entry in entries],
            add_space_prefix=normalizer.get(3) != b"\0",
        )
    except (IndexError, KeyError, ValueError, struct.error):
        raise ModelError(path, "truncated, or not a SentencePiece model; use a tokenizer.json") from None
    if trainer.get(3) != bytes([_BPE]) or normalizer.get(2):
        raise ModelError(path, "unsupported: not BPE, or it normalizes text; use a tokenizer.json")
    return table


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and bytes. An integer stays encoded, which below 128 is its one byte."""
    at = 0
    while at < len(data):
        key, at = _integer(data, at)
        if key & 7 == 2:
            size, at = _integer(data, at)
        else:
            size = _integer(data, at)[1] - at if key & 7 == 0 else {1: 8, 5: 4}[key & 7]
        if at + size > len(data):
            raise IndexError
        yield key >> 3, data[at : at + size]
        at += size


def _integer(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return value, at
    raise ValueError
