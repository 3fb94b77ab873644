"""What llama.cpp's metadata and tensor conventions mean, in the checkpoint's words."""

from pathlib import Path

import numpy as np

from octavo.model.checkpoint import Checkpoint, Config
from octavo.model.errors import ModelError
from octavo.model.formats.gguf_file import read_container
from octavo.model.tensor import Tensor
from octavo.model.vocabulary import PieceTable, PieceType, Vocabulary

_SETTINGS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
}
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_END_TOKENS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_INTERLEAVED_ROPE = {"llama"}  # no key says so: it follows from the architecture


def read(path: Path) -> Checkpoint:
    metadata, tensors = read_container(path)
    if "split.count" in metadata and metadata.values["split.count"] not in (0, 1):
        raise ModelError(
            path, "unsupported: one part of a split GGUF; join them with llama-gguf-split --merge"
        )
    vocabulary = read_vocabulary(metadata)
    config = _config(metadata, tensors)
    if config.text("model_type") in _INTERLEAVED_ROPE:
        tensors = {name: _half_split(tensor, config) for name, tensor in tensors.items()}
    sampling = {ours: metadata.values.get(f"general.sampling.{key}") for ours, key in _SAMPLING.items()}
    return Checkpoint(path, config, tensors, vocabulary, Config(path, sampling))


def _config(metadata: Config, tensors: dict[str, Tensor]) -> Config:
    architecture = metadata.text("general.architecture")
    own = metadata.under(f"{architecture}.").values
    if "token_embd.weight" not in tensors:
        raise ModelError(metadata.source, "missing tensor token_embd.weight")
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    scaling = own.get("rope.scaling.type", "linear" if factor else "none")
    rope = {
        "rope_theta": own.get("rope.freq_base"),
        "rope_type": "default" if scaling == "none" else scaling,
        "factor": factor,
        "rotary_dim": own.get("rope.dimension_count"),
    }
    values = {ours: own.get(key) for ours, key in _SETTINGS.items()}
    values |= {"model_type": architecture, "vocab_size": tensors["token_embd.weight"].rows}
    return Config(metadata.source, values | {"rope_parameters": rope})


def _half_split(tensor: Tensor, config: Config) -> Tensor:
    """Undoes the converter's interleaving of the rows that RoPE pairs, within each head of Q and K."""
    module = tensor.name.split(".")[-2:][0]
    if module not in ("attn_q", "attn_k"):
        return tensor
    heads = config.size("num_attention_heads")
    heads = config.size("num_key_value_heads", heads) if module == "attn_k" else heads
    if len(tensor.shape) > 2 or tensor.shape[0] % (2 * heads):
        raise ModelError(config.source, f"damaged: tensor {tensor.name} does not divide into {heads} heads")
    rows = np.arange(tensor.shape[0]).reshape(heads, -1)
    turned = config.section("rope_parameters").size("rotary_dim", rows.shape[1])
    return tensor.select(np.hstack([rows[:, :turned:2], rows[:, 1:turned:2], rows[:, turned:]]).ravel())


def read_vocabulary(metadata: Config) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml.")
    if "tokens" not in keys:
        raise ModelError(metadata.source, "missing tokenizer: the file has no tokenizer.ggml.tokens")
    pieces = keys.items("tokens", str)
    table = PieceTable(
        algorithm=keys.text("model"),
        pieces=pieces,
        types=keys.items("token_type", int, [PieceType.NORMAL] * len(pieces)),
        scores=keys.items("scores", float, [0.0] * len(pieces)),
        merges=keys.items("merges", str, []),
        pre_tokenizer=keys.text("pre", "default"),
        add_space_prefix=keys.flag("add_space_prefix", True),
    )
    if not len(pieces) == len(table.types) == len(table.scores):
        raise ModelError(
            metadata.source, "damaged: the tokenizer's tokens, types and scores differ in number"
        )

    usual = {"unknown": 0, "bos": 1, "eos": 2} if table.algorithm == "llama" else {}
    stated = {r: keys.values.get(f"{r}_token_id", usual.get(r)) for r in (*_ROLES.values(), *_END_TOKENS)}
    ids = {role: token for role, token in stated.items() if type(token) is int and 0 <= token < len(pieces)}
    named = metadata.under("tokenizer.chat_template.")
    templates = {name: named.text(name) for name in named.values}
    if "tokenizer.chat_template" in metadata:
        templates["default"] = metadata.text("tokenizer.chat_template")
    return Vocabulary(
        metadata.source,
        table,
        roles={ours: pieces[ids[role]] for ours, role in _ROLES.items() if role in ids},
        bos=ids.get("bos"),
        add_bos=keys.flag("add_bos_token", False) if "add_bos_token" in keys else None,
        end_tokens=frozenset(ids[role] for role in _END_TOKENS if role in ids),
        chat_templates=templates,
    )
