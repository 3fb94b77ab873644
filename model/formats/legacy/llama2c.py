"""Checkpoints of llama2.c, versions 0 to 2, and its tokenizer.bin."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.formats import rope_order
from octavo.model.formats.cursor import cursor_in
from octavo.model.formats.legacy.llama_pieces import llama_vocabulary
from octavo.model.formats.legacy.scaled_integers import as_blocks
from octavo.model.tokenizer.vocabulary import Vocabulary
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F32, Q8_0, Bytes, Floats

MAGIC = b"24ka"

_INT8 = replace(F32, block=np.dtype([("value", "i1")]))
_SETTINGS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
)


@dataclass(frozen=True)
class _Header:
    version: int
    sizes: list[int]  # in the order of the settings above
    tied: bool
    group: int = 0  # weights that share a scale, in version 2


def is_plausible(start: bytes) -> bool:
    """Tells whether `start` is seven sizes that fit together. Version 0 has no other magic."""
    if len(start) < 28:
        return False
    width, hidden, layers, heads, kv_heads, vocabulary, context = np.frombuffer(start[:28], "<i4").tolist()
    in_range = all(0 < size < 1 << 20 for size in (width, hidden, heads, kv_heads, abs(vocabulary), context))
    return in_range and 0 < layers <= 1024 and width % heads == heads % kv_heads == 0


def read(path: Path, vocabulary: Vocabulary | None) -> Checkpoint:
    header = _header(path)
    tensors = {}
    offset = 256 if header.version else 28
    for name, shape in _layout(header):
        if header.group and len(shape) == 2:
            tensors[name], size = _quantized(name, shape, path, offset, header.group)
        else:
            tensors[name] = Tensor.in_file(name, F32, shape, path, offset)
            size = tensors[name].nbytes
        offset += size
    if offset != path.stat().st_size:
        cause = f"damaged: its header implies {offset:,} bytes, but it has {path.stat().st_size:,}"
        raise ModelError(path, cause)
    tensors.pop("freq_cis", None)  # RoPE's table, which the plan computes
    sizes = dict(zip(_SETTINGS, header.sizes, strict=True))
    config = Config(path, {"model_type": "llama", "rms_norm_eps": 1e-5, **sizes})
    vocabulary = vocabulary or read_vocabulary(_tokenizer_beside(path, sizes["vocab_size"]))
    return Checkpoint(path, config, rope_order.reordered(tensors, config), vocabulary, Config(path, {}))


def read_vocabulary(path: Path) -> Vocabulary:
    with cursor_in(path) as cursor:
        has_scores = cursor.take(9)[4:] != b"<unk>"  # only the earliest variant starts with its first piece
        cursor.position = 4 if has_scores else 0
        records = []
        while cursor.position < cursor.size:
            score = cursor.numbers("f")[0] if has_scores else None
            records.append((cursor.length_prefixed(), score))
    return llama_vocabulary(path, records)


def _tokenizer_beside(path: Path, size: int) -> Path:
    for name in (f"tok{size}.bin", "tokenizer.bin"):
        if path.with_name(name).exists():
            return path.with_name(name)
    raise ModelError(path.with_name("tokenizer.bin"), "missing: put it beside the model, or give --tokenizer")


def _header(path: Path) -> _Header:
    with cursor_in(path) as cursor:
        version = cursor.numbers("i")[0] if cursor.take(4) == MAGIC else None
        if version not in (None, 1, 2):
            raise ModelError(path, f"unsupported version {version} of llama2.c's format")
        cursor.position = 8 if version else 0
        raw = cursor.take(28)
        tied = cursor.numbers("?")[0] if version else None
        group = cursor.numbers("i")[0] if version else 0
    if not is_plausible(raw) or (version == 2 and group < 1):
        raise ModelError(path, "damaged: the sizes in its header do not fit together")
    sizes = np.frombuffer(raw, "<i4").tolist()
    if tied is None:  # version 0 negates the vocabulary's size if the model has a head of its own
        tied = sizes[_SETTINGS.index("vocab_size")] > 0
    return _Header(version or 0, list(map(abs, sizes)), tied, group if version == 2 else 0)


def _layout(header: _Header) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields each tensor's name and shape, in the file's order."""
    width, hidden, layers, heads, kv_heads, vocabulary, context = header.sizes
    head_size = width // heads
    attention = {
        "attn_q": (width, width),
        "attn_k": (kv_heads * head_size, width),
        "attn_v": (kv_heads * head_size, width),
        "attn_output": (width, width),
    }
    feed_forward = {"ffn_gate": (hidden, width), "ffn_down": (width, hidden), "ffn_up": (hidden, width)}
    matrices = attention | feed_forward | {"token_embd": (vocabulary, width), "output": (vocabulary, width)}
    if header.version:
        order = ["attn_norm", "ffn_norm", "output_norm", "token_embd", *attention, *feed_forward]
    else:
        order = ["token_embd", "attn_norm", *attention, "ffn_norm", *feed_forward, "output_norm", "freq_cis"]
    if not header.tied:
        order.append("output")
    for module in order:
        shape = matrices.get(module, (width,))
        if module == "freq_cis":
            yield module, (context * head_size,)
        elif module.startswith(("attn", "ffn")):
            yield from ((f"blk.{layer}.{module}.weight", shape) for layer in range(layers))
        else:
            yield f"{module}.weight", shape


def _quantized(name: str, shape: tuple[int, ...], path: Path, offset: int, group: int) -> tuple[Tensor, int]:
    """Reads a matrix, and its size in the file. Groups run over all of it, and may straddle rows."""
    count = math.prod(shape)
    columns = shape[1]
    if count % group:
        raise ModelError(path, f"damaged: tensor {name} does not divide into groups of {group}")
    integers = Tensor.in_file(name, _INT8, shape, path, offset)
    groups = Tensor.in_file(name, F32, (count // group, 1), path, offset + count)

    def scales(start: int, stop: int, step: int) -> Floats:
        numbers = np.arange(start * columns, stop * columns, step) // group
        covering = F32.decode(groups.read(int(numbers[0]), int(numbers[-1]) + 1))
        return np.asarray(covering[numbers - numbers[0], 0], np.float32)

    def as_floats(start: int, stop: int) -> Bytes:
        return F32.encode(
            _INT8.decode(integers.read(start, stop)) * scales(start, stop, 1).reshape(-1, columns)
        )

    if columns % 32 or group % 32:
        return Tensor(name, F32, shape, as_floats), count + groups.nbytes
    return as_blocks(name, Q8_0, shape, integers.read, lambda a, b: scales(a, b, 32)), count + groups.nbytes
