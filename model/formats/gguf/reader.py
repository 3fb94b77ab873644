"""What llama.cpp's metadata and tensor conventions mean, in the checkpoint's words."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from octavo.model.errors import ModelError
from octavo.model.formats import rope_order
from octavo.model.formats.gguf import config as gguf_config
from octavo.model.formats.gguf import keys as gguf_keys
from octavo.model.formats.gguf import octavo_0_1 as gguf_octavo_0_1
from octavo.model.formats.gguf.container import read_container
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType, Vocabulary
from octavo.model.weights.checkpoint import Checkpoint, Config, Readout
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F32, Q8_0, WEIGHT_TYPES

_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
}
_ADDED = (PieceType.CONTROL, PieceType.USER_DEFINED)
_GUESSED_SPLITTING = (
    "The GGUF names no pre-tokenizer (tokenizer.ggml.pre), so text is split by a guess, which can make "
    "replies worse. Convert the model again, or give --tokenizer with its tokenizer.json."
)


def read(path: Path, vocabulary: Vocabulary | None) -> Checkpoint:
    metadata, stored = read_container(path)
    config = gguf_config.read_config(metadata, stored)
    architecture = metadata.text("general.architecture")
    own = metadata.under(f"{architecture}.")
    notes = []
    if gguf_octavo_0_1.wrote(metadata):
        config = gguf_octavo_0_1.restored_config(config, own)
    else:
        notes += gguf_config.ignored_settings(own)
    if foreign := sorted({tensor.type.name for tensor in stored.values()} - WEIGHT_TYPES.keys()):
        notes.append(f"{', '.join(foreign)} weights are converted to Q8_0 at load.")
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
        notes=notes,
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


def read_vocabulary(metadata: Config) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml.")
    if "tokens" not in keys:
        raise ModelError(metadata.source, "missing tokenizer: the file has no tokenizer.ggml.tokens")
    pieces = keys.items("tokens", str)
    table = PieceTable(
        algorithm=keys.text("model"),
        pieces=pieces,
        types=keys.items("token_type", int, [PieceType.NORMAL] * len(pieces)),
        scores=_scores(keys, len(pieces)),
        merges=keys.items("merges", str, []),
        pre_tokenizer=keys.text("pre", "") or None,
        add_space_prefix=keys.flag("add_space_prefix", True),
        lowercase=keys.flag("normalizer.lowercase", True),
        strip_accents=keys.optional_flag("normalizer.strip_accents"),
        nfc=keys.flag("normalizer.nfc", False),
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
    end_tokens = [ids[role] for role in gguf_keys.END_TOKENS if role in ids]
    vocabulary = Vocabulary(
        metadata.source,
        table,
        roles={ours: pieces[ids[role]] for ours, role in gguf_keys.ROLES.items() if role in ids},
        bos=ids.get("bos"),
        add_bos=keys.optional_flag("add_bos_token"),
        add_eos=keys.flag("add_eos_token", False),
        end_tokens=frozenset(end_tokens + metadata.items(gguf_keys.MORE_END_TOKENS, int, [])),
        chat_templates=templates,
        notes=(_GUESSED_SPLITTING,) if table.algorithm == "gpt2" and not table.pre_tokenizer else (),
    )
    return gguf_octavo_0_1.restored_vocabulary(vocabulary) if gguf_octavo_0_1.wrote(metadata) else vocabulary


def _scores(keys: Config, count: int) -> list[float]:
    """llama.cpp takes integers too."""
    stated = keys.values.get("scores")
    if isinstance(stated, list) and stated and type(stated[0]) is int:
        return [float(score) for score in stated]
    return keys.items("scores", float, [0.0] * count)
