"""What llama.cpp's metadata and tensor conventions mean, in the checkpoint's words."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from octavo.model.checkpoint import Checkpoint, Config, Readout
from octavo.model.errors import ModelError
from octavo.model.formats import gguf_keys, rope_order
from octavo.model.formats.gguf_file import read_container
from octavo.model.formats.huggingface_config import GEMMA_2
from octavo.model.quant import F32, Q8_0, WEIGHT_TYPES
from octavo.model.tensor import Tensor
from octavo.model.vocabulary import PieceTable, PieceType, Vocabulary

_FAMILIES = {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
}
_ADDED = (PieceType.CONTROL, PieceType.USER_DEFINED)
_LARGEST_GEMMAS = {("gemma2", 46), ("gemma3", 62)}  # by their layers; no key says that their scores differ


def read(path: Path, vocabulary: Vocabulary | None) -> Checkpoint:
    metadata, stored = read_container(path)
    architecture = metadata.text("general.architecture")
    own = metadata.under(f"{architecture}.")
    config = _config(architecture, own, stored)
    foreign = sorted({tensor.type.name for tensor in stored.values()} - WEIGHT_TYPES.keys())
    tensors = dict(pair for tensor in stored.values() for pair in _matrices(tensor, config))
    if architecture in gguf_keys.INTERLEAVED_ROPE:
        tensors = rope_order.reordered(tensors, config)
    sampling = {
        ours: metadata.values.get(f"general.sampling.{key}") for ours, key in gguf_keys.SAMPLING.items()
    }
    pooling = gguf_keys.POOLINGS.get(own.optional_size("pooling_type") or 0)
    labels = tuple(own.items("classifier.output_labels", str, []))
    return Checkpoint(
        path,
        config,
        tensors,
        vocabulary or read_vocabulary(metadata),
        Config(path, sampling),
        readout=Readout(
            pooling, own.flag("octavo.normalized", True), labels, own.text("octavo.squash", "") or None
        ),
        notes=[f"{', '.join(foreign)} weights are converted to Q8_0 at load."] if foreign else [],
    )


def _matrices(tensor: Tensor, config: Config) -> Iterator[tuple[str, Tensor]]:
    """A tensor in a type that back ends run, or each expert of a stack."""
    if tensor.type.name not in WEIGHT_TYPES:
        tensor = tensor.converted(F32 if tensor.columns % Q8_0.block_size else Q8_0)
    stem = tensor.name.removesuffix("_exps.weight")
    if stem != tensor.name and len(tensor.shape) == 3 and tensor.shape[0] == config.size("num_experts"):
        yield from ((f"{stem}.{expert}.weight", tensor.part(expert)) for expert in range(tensor.shape[0]))
    elif tensor.name == "cls.output.weight":  # a matrix, even if it has one row
        yield tensor.name, replace(tensor, shape=(tensor.rows, tensor.columns))
    else:
        yield tensor.name, tensor


def _config(architecture: str, own: Config, tensors: dict[str, Tensor]) -> Config:
    if "token_embd.weight" not in tensors:
        raise ModelError(own.source, "missing tensor token_embd.weight")
    values = {ours: own.values.get(key) for ours, (key, _) in gguf_keys.SETTINGS.items()}
    if architecture == "gemma2":
        values |= {key: default for key, default in GEMMA_2.items() if values[key] is None}
    values["is_causal"] = own.flag("attention.causal", True)
    values["tie_word_embeddings"] = own.flag("octavo.generates", True)
    values["model_type"] = _FAMILIES.get(architecture, architecture)
    values["vocab_size"] = tensors["token_embd.weight"].rows
    values["rope_parameters"] = _rope(own, "rope_factors_long.weight" in tensors)
    values["local_rope_parameters"] = {"rope_theta": own.values.get("rope.freq_base_swa")}
    pattern = own.values.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        values["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    else:
        values["sliding_window_pattern"] = pattern
    if (architecture, own.optional_size("block_count")) in _LARGEST_GEMMAS:
        values["query_pre_attn_scalar"] = own.size("embedding_length") / own.size("attention.head_count")
    elif architecture.startswith("gemma") and "attention.scale" in own:
        values["query_pre_attn_scalar"] = own.number("attention.scale") ** -2
    return Config(own.source, values)


def _rope(own: Config, has_long_factors: bool) -> dict[str, Any]:
    rope = {ours: own.values.get(key) for ours, (key, _) in gguf_keys.ROPE.items()}
    rope["factor"] = rope["factor"] or own.values.get("rope.scale_linear") or None
    kind = (
        "longrope"
        if has_long_factors
        else own.text("rope.scaling.type", "linear" if rope["factor"] else "none")
    )
    factor = own.values.get(gguf_keys.ATTENTION_FACTORS.get(kind, ""))
    return rope | {"rope_type": "default" if kind == "none" else kind, "attention_factor": factor}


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
        lowercase=keys.flag("normalizer.lowercase", True),
    )
    if not len(pieces) == len(table.types) == len(table.scores):
        raise ModelError(
            metadata.source, "damaged: the tokenizer's tokens, types and scores differ in number"
        )

    if (metadata.values.get("general.architecture"), table.algorithm) == ("phi3", "llama"):  # no key says so
        added = {piece for piece, kind in zip(pieces, table.types, strict=True) if kind in _ADDED}
        table = replace(table, strips_after=frozenset(added - {"<s>", "<|endoftext|>"}))
    usual = _USUAL_IDS.get(table.algorithm, {})
    stated = {
        r: keys.values.get(f"{r}_token_id", usual.get(r))
        for r in (*gguf_keys.ROLES.values(), *gguf_keys.END_TOKENS)
    }
    ids = {role: token for role, token in stated.items() if type(token) is int and 0 <= token < len(pieces)}
    named = metadata.under("tokenizer.chat_template.")
    templates = {name: named.text(name) for name in named.values}
    if "tokenizer.chat_template" in metadata:
        templates["default"] = metadata.text("tokenizer.chat_template")
    return Vocabulary(
        metadata.source,
        table,
        roles={ours: pieces[ids[role]] for ours, role in gguf_keys.ROLES.items() if role in ids},
        bos=ids.get("bos"),
        add_bos=keys.flag("add_bos_token", False) if "add_bos_token" in keys else None,
        add_eos=keys.flag("add_eos_token", False),
        end_tokens=frozenset(ids[role] for role in gguf_keys.END_TOKENS if role in ids),
        chat_templates=templates,
    )
