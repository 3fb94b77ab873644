"""llama.cpp's files from before GGUF: GGML, GGMF and GGJT. They hold only Llama, and few of its settings."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.formats import rope_order
from octavo.model.formats.cursor import Cursor, cursor_in
from octavo.model.formats.ggml_types import weight_type
from octavo.model.formats.legacy.llama_pieces import llama_vocabulary
from octavo.model.tokenizer.vocabulary import Vocabulary
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import WEIGHT_TYPES, Bytes, WeightType

VERSIONS = {b"lmgg": (0,), b"fmgg": (1,), b"tjgg": (1, 2, 3)}  # by the file's first bytes

_LAYER = re.compile(r"layers\.([0-9]+)\.(.+)\.weight")
_MODULES = {
    "attention_norm": "attn_norm",
    "attention.wq": "attn_q",
    "attention.wk": "attn_k",
    "attention.wv": "attn_v",
    "attention.wo": "attn_output",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}
_NAMES = {"tok_embeddings.weight": "token_embd.weight", "norm.weight": "output_norm.weight"}


def read(path: Path, vocabulary: Vocabulary | None) -> Checkpoint:
    with cursor_in(path) as header:
        magic = header.take(4)
        version = 0 if magic == b"lmgg" else header.numbers("I")[0]
        if version not in VERSIONS[magic]:
            raise ModelError(path, f"unsupported version {version} of the GGML format; use a GGUF file")
        vocab_size, width, _, heads, layers, head_size, _ = header.numbers("I", 7)
        if not 0 < heads * head_size == width:
            raise ModelError(path, "unsupported: a GGML file whose header is not a Llama's; use a GGUF file")
        header.expect(4 * vocab_size)
        pieces = [
            (header.length_prefixed(), header.numbers("f")[0] if version else None) for _ in range(vocab_size)
        ]
        tensors = {}
        while header.position < header.size:
            tensor = _tensor(header, version, aligned=magic == b"tjgg")
            layer = _LAYER.fullmatch(tensor.name)
            name = f"blk.{layer[1]}.{_MODULES.get(layer[2])}.weight" if layer else _NAMES.get(tensor.name)
            tensors[name or tensor.name] = tensor

    # These files were never tied, so one with no head was cut between two tensors.
    if missing := {"output.weight", "blk.0.ffn_gate.weight", "blk.0.attn_k.weight"} - tensors.keys():
        raise ModelError(path, f"truncated, or one part of several: it has no {min(missing)}")
    # Llama 2 came after version 3, which may hold either generation. llama.cpp split the difference in eps.
    context = 4096 if version == 3 else 2048
    settings = {
        "model_type": "llama",
        "max_position_embeddings": context,
        "rms_norm_eps": 5e-6 if version == 3 else 1e-6,
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": tensors["blk.0.ffn_gate.weight"].rows,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": tensors["blk.0.attn_k.weight"].rows // head_size,
    }
    config = Config(path, settings)
    note = f"This format states no context or RoPE base, so {context} and 10000 are assumed."
    return Checkpoint(
        path,
        config,
        rope_order.reordered(tensors, config),
        vocabulary or llama_vocabulary(path, pieces),
        Config(path, {}),
        notes=[note],
    )


def _tensor(header: Cursor, version: int, aligned: bool) -> Tensor:
    rank, name_length, number = header.numbers("I", 3)
    if rank not in (1, 2):
        cause = f"damaged: a tensor at byte {header.position:,} has {rank:,} dimensions"
        raise ModelError(header.path, cause)
    shape = tuple(reversed(header.numbers("I", rank)))
    name = header.take(name_length).decode(errors="replace")[:200]
    if aligned:
        header.position += -header.position % 32
    kind = weight_type(header.path, name, number)
    if kind.name not in WEIGHT_TYPES:
        raise ModelError(header.path, f"damaged: tensor {name} has a type that is newer than the format")
    stored = _old_block(kind) if version < 3 and kind.name in ("Q4_0", "Q4_1", "Q8_0") else kind
    tensor = Tensor.in_file(name, stored, shape, header.path, header.position)
    header.position += tensor.nbytes
    if version == 3 or kind.block_size != 32:
        return tensor
    return replace(tensor, type=kind, read=lambda a, b: _modernized(tensor.read(a, b), stored, kind, version))


def _old_block(kind: WeightType) -> WeightType:
    """Describes a type as it was before version 3, with scales of 32 bits."""
    fields = [(name, "<f4" if name in ("d", "m") else kind.block[name]) for name in kind.block.names or ()]
    return replace(kind, block=np.dtype(fields))


def _modernized(raw: Bytes, stored: WeightType, kind: WeightType, version: int) -> Bytes:
    """Converts rows of an old version's blocks to the present layout."""
    with np.errstate(over="ignore"):
        blocks = raw.reshape(-1).view(stored.block).astype(kind.block)
    if version < 2 and kind.name != "Q8_0":  # a byte held two neighbours, and now holds weights j and j + 16
        integers = np.stack([blocks["q"] & 15, blocks["q"] >> 4], axis=-1).reshape(-1, 32)
        blocks["q"] = integers[:, :16] | integers[:, 16:] << 4
    return blocks.view(np.uint8).reshape(len(raw), -1)
