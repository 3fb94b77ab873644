"""The safetensors container: the length of a JSON header, the header, then the tensors' bytes."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.formats.files import opened, parse_json
from octavo.model.formats.huggingface import fp8
from octavo.model.formats.legacy import jlama
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import BF16, F16, F32, WeightType

_BYTES = WeightType("U8", 1, np.dtype([("value", "u1")]), lambda blocks: blocks["value"].astype(np.float32))
# A tensor of these types is half of a quantized one, and must be joined with its scales.
PACKED_TYPES = (_BYTES, fp8.E4M3)
_TYPES = {kind.name: kind for kind in (F32, F16, BF16, *PACKED_TYPES)} | jlama.TYPES
_LONGEST_HEADER = 100_000_000  # the format's own limit


def read_tensors(path: Path, ignored: re.Pattern[str] | None) -> dict[str, Tensor]:
    """Reads a file's tensors by name. Those that match `ignored` are left out, whatever their type."""
    header, data_start = _read_header(path)
    return {
        name: _tensor(path, data_start, name, entry)
        for name, entry in header.items()
        if ignored is None or not ignored.search(name)
    }


def read_names(path: Path) -> list[str]:
    """Lists the names of all a file's tensors."""
    return list(_read_header(path)[0])


def unsupported_type(source: Path, dtype: str, tensor: str) -> ModelError:
    return ModelError(source, f"unsupported type {dtype} of tensor {tensor}; use F32, F16 or BF16")


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Reads each tensor's entry, and finds where the data starts."""
    with opened(path) as file:
        length = int.from_bytes(file.read(8), "little")
        size = path.stat().st_size
        if length > _LONGEST_HEADER or file.peek()[:1] not in b"{":
            raise ModelError(path, "damaged: not a safetensors file")
        if 8 + length > size:
            raise ModelError(path, f"truncated: it has {size:,} bytes, and ends inside its header")
        header = parse_json(path, file.read(length))
    header.pop("__metadata__", None)
    return header, 8 + length


def _tensor(path: Path, data_start: int, name: str, entry: Any) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]} if (
            start >= 0 and all(type(size) is int for size in shape)
        ):
            if dtype not in _TYPES:
                raise unsupported_type(path, dtype, name)
            if 0 in shape:
                raise ModelError(path, f"unsupported: tensor {name} is empty")
            tensor = Tensor.in_file(name, _TYPES[dtype], tuple(shape) or (1,), path, data_start + start)
            if tensor.nbytes == end - start:
                return tensor
    raise ModelError(path, f"damaged: the header's entry for tensor {name} is not valid")
