"""The GGUF container: typed metadata, a record for each tensor, then the tensors' bytes."""

import mmap
import struct
from pathlib import Path
from typing import Any

from octavo.model.checkpoint import Config
from octavo.model.errors import ModelError
from octavo.model.formats.files import opened
from octavo.model.quant import WEIGHT_TYPES
from octavo.model.tensor import Tensor

MAGIC = b"GGUF"

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TENSOR_TYPES = {
    0: "F32",
    1: "F16",
    30: "BF16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    20: "IQ4_NL",
    23: "IQ4_XS",
}
_LENGTH = struct.Struct("<Q")


def read_container(path: Path) -> tuple[Config, dict[str, Tensor]]:
    with opened(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = _Header(path, data)
        _, version = header.numbers("I", 2)
        if version not in (2, 3):
            raise ModelError(path, f"unsupported GGUF version {version}; use little-endian version 2 or 3")
        tensor_count, key_count = header.numbers("Q", 2)
        header.expect(24 * tensor_count + 13 * key_count)  # the shortest that they could be
        metadata = Config(path, {header.string(): header.value() for _ in range(key_count)})
        records = [header.tensor_record() for _ in range(tensor_count)]
    data_start = header.position + -header.position % metadata.size("general.alignment", 32)

    tensors = {}
    for name, shape, type_id, offset in records:
        type_name = _TENSOR_TYPES.get(type_id, f"number {type_id}")
        if type_name not in WEIGHT_TYPES:
            raise ModelError(path, f"unsupported type {type_name} of {name}; use {', '.join(WEIGHT_TYPES)}")
        if name in tensors:
            raise ModelError(path, f"damaged: two tensors are named {name}")
        tensors[name] = Tensor.in_file(name, WEIGHT_TYPES[type_name], shape, path, data_start + offset)
    return metadata, tensors


class _Header:
    """Every count is held against the bytes that are left before anything is allocated for it."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data = path, data
        self.position = 0

    def expect(self, size: int) -> None:
        if self.position + size > len(self._data):
            raise ModelError(
                self._path, f"truncated: it has {len(self._data):,} bytes, and ends in its header"
            )

    def numbers(self, code: str, count: int = 1) -> list[Any]:
        size = count * struct.calcsize(code)
        self.expect(size)
        self.position += size
        return list(struct.unpack_from(f"<{count}{code}", self._data, self.position - size))

    def string(self) -> str:
        self.expect(_LENGTH.size)
        (length,) = _LENGTH.unpack_from(self._data, self.position)
        self.expect(_LENGTH.size + length)
        self.position += _LENGTH.size + length
        return self._data[self.position - length : self.position].decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _ARRAY:
            return self._values(self.numbers("I")[0], self.numbers("Q")[0])
        return self._values(kind, 1)[0]

    def tensor_record(self) -> tuple[str, tuple[int, ...], int, int]:
        name, (rank,) = self.string(), self.numbers("I")
        if rank > 4:
            raise ModelError(self._path, f"damaged: tensor {name:.80} has {rank:,} dimensions")
        return name, tuple(reversed(self.numbers("Q", rank))), self.numbers("I")[0], self.numbers("Q")[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            self.expect(count * _LENGTH.size)
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ModelError(self._path, f"damaged: a value of unknown type {kind} at byte {self.position:,}")
        return self.numbers(_NUMBERS[kind], count)
