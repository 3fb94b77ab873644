"""The GGUF container: typed metadata, a record for each tensor, then the tensors' bytes."""

import re
from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.formats.cursor import Cursor, cursor_in
from octavo.model.formats.ggml_types import weight_type
from octavo.model.weights.checkpoint import Config
from octavo.model.weights.tensor import Tensor

MAGIC = b"GGUF"
PART_NAME = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf", re.DOTALL)

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9


def is_first_part(name: str) -> bool:
    """Tells by its name whether a file is the first part of a split GGUF, or a whole one."""
    return not PART_NAME.fullmatch(name) or "-00001-of-" in name


def read_container(path: Path) -> tuple[Config, dict[str, Tensor]]:
    """Reads a GGUF's metadata, and its tensors by name. Any part of a split file stands for all of them."""
    metadata, tensors = _read_part(path)
    if (count := metadata.optional_size("split.count") or 1) > 1:
        metadata, tensors = _read_all_parts(path, count)
    named = {tensor.name: tensor for tensor in tensors}
    if len(named) < len(tensors):
        repeated = next(tensor.name for tensor in tensors if named[tensor.name] is not tensor)
        raise ModelError(path, f"damaged: two tensors are named {repeated}")
    return metadata, named


def _read_all_parts(path: Path, count: int) -> tuple[Config, list[Tensor]]:
    name = PART_NAME.fullmatch(path.name)
    if name is None or int(name[2]) != count:
        raise ModelError(path, f"missing its other parts: name each as NAME-00001-of-{count:05}.gguf")
    parts = [_read_part(path.with_name(f"{name[1]}-{n + 1:05}-of-{count:05}.gguf")) for n in range(count)]
    tensors = [tensor for _, each in parts for tensor in each]
    for number, (part, _) in enumerate(parts):
        if part.values.get("split.no") != number or part.values.get("split.tensors.count") != len(tensors):
            raise ModelError(part.source, f"damaged: it is not part {number + 1} of the same model")
    metadata, _ = parts[0]  # only the first part has the model's
    return metadata, tensors


def _read_part(path: Path) -> tuple[Config, list[Tensor]]:
    with cursor_in(path) as header:
        magic = header.take(4)
        (version,) = header.numbers("I")
        if magic != MAGIC or version not in (2, 3):
            raise ModelError(path, f"unsupported GGUF version {version}; use little-endian version 2 or 3")
        tensor_count, key_count = header.numbers("Q", 2)
        header.expect(24 * tensor_count + 13 * key_count)  # the shortest that they could be
        metadata = Config(path, {_string(header): _value(header) for _ in range(key_count)})
        infos = [_tensor_info(header) for _ in range(tensor_count)]
    start = header.position + -header.position % metadata.size("general.alignment", 32)
    return metadata, [
        Tensor.in_file(name, weight_type(path, name, kind), shape, path, start + offset)
        for name, shape, kind, offset in infos
    ]


def _string(header: Cursor) -> str:
    return header.strings(1)[0]


def _value(header: Cursor) -> Any:
    (kind,) = header.numbers("I")
    if kind == _ARRAY:
        return _values(header, header.numbers("I")[0], header.numbers("Q")[0])
    return _values(header, kind, 1)[0]


def _values(header: Cursor, kind: int, count: int) -> list[Any]:
    if kind == _STRING:
        return header.strings(count)
    if kind == _ARRAY:
        raise ModelError(header.path, f"unsupported: an array of arrays at byte {header.position:,}")
    if kind not in _NUMBERS:
        raise ModelError(header.path, f"damaged: a value of unknown type {kind} at byte {header.position:,}")
    return header.numbers(_NUMBERS[kind], count)


def _tensor_info(header: Cursor) -> tuple[str, tuple[int, ...], int, int]:
    """Reads a tensor's name, its shape, its type's number, and its offset from the start of the data."""
    name = _string(header)
    (rank,) = header.numbers("I")
    if rank > 4:
        raise ModelError(header.path, f"damaged: tensor {name:.80} has {rank:,} dimensions")
    shape = tuple(reversed(header.numbers("Q", rank)))
    (kind,) = header.numbers("I")
    (offset,) = header.numbers("Q")
    return name, shape, kind, offset
