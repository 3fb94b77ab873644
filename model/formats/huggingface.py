"""A folder as transformers saves it: config.json, safetensors and tokenizer.json."""

from pathlib import Path

import numpy as np

from octavo.model.checkpoint import Checkpoint, Config
from octavo.model.errors import ModelError
from octavo.model.formats import huggingface_names, safetensors
from octavo.model.formats.files import read_json, read_text
from octavo.model.tensor import Tensor
from octavo.model.vocabulary import Vocabulary

_OLD_SPELLINGS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "layer_norm_eps",
}
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p", "repetition_penalty")


def read(folder: Path) -> Checkpoint:
    config, generation = read_config(folder), _optional(folder / "generation_config.json")
    named = (huggingface_names.translate(tensor) for tensor in _tensors(folder))
    tensors = _with_tied_head(folder, config, dict(named))
    sampling = {key: generation.values[key] for key in _SAMPLING if key in generation}
    if not generation.flag("do_sample", True):
        sampling["temperature"] = 0
    vocabulary = _vocabulary(folder, config, generation)
    return Checkpoint(
        folder, config, tensors, vocabulary, Config(generation.source, sampling), as_trained=True
    )


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    config = Config(path, {_OLD_SPELLINGS.get(key, key): value for key, value in read_json(path).items()})
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "unknown")
        raise ModelError(path, f"unsupported quantization {method}; use the float model or a GGUF file")
    # transformers 5 gathers under `rope_parameters` what earlier versions kept in three places.
    rope = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope |= {**config.section("rope_scaling").values, **config.section("rope_parameters").values}
    rope.setdefault("rope_type", rope.get("type"))
    return Config(path, {**config.values, "rope_parameters": rope})


def shard_names(index: Path) -> list[str]:
    shards = Config(index, read_json(index)).section("weight_map")
    names = sorted({shards.text(tensor) for tensor in shards.values})
    if not names or any(Path(name).name != name or not name.isprintable() for name in names):
        raise ModelError(index, "damaged: weight_map must name files in the same folder")
    return names


def _optional(path: Path) -> Config:
    return Config(path, read_json(path) if path.exists() else {})


def _tensors(folder: Path) -> list[Tensor]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        files = [single]
    elif index.exists():
        files = [folder / name for name in shard_names(index)]
    elif pickle := next(folder.glob("pytorch_model*.bin"), None):
        raise ModelError(pickle, "unsupported: pickled weights can run code; convert them to safetensors")
    else:
        raise ModelError(single, "missing: no such file")
    return [
        t for file in files for t in safetensors.read_tensors(file, huggingface_names.NOT_WEIGHTS).values()
    ]


def _with_tied_head(folder: Path, config: Config, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied head is no tensor at all, though some tools save it twice, or only under the head's name."""
    head, embedding = tensors.get("output.weight"), tensors.get("token_embd.weight")
    if head is None and not config.flag("tie_word_embeddings", True):
        raise ModelError(folder, "missing tensor lm_head.weight, though tie_word_embeddings is false")
    if head and config.flag("tie_word_embeddings", True) and (embedding is None or _same(head, embedding)):
        tensors["token_embd.weight"] = tensors.pop("output.weight")
    return tensors


def _same(a: Tensor, b: Tensor) -> bool:
    pieces = ((start, min(start + 1024, a.rows)) for start in range(0, a.rows, 1024))
    return (a.type, a.shape) == (b.type, b.shape) and all(
        np.array_equal(a.read(*p), b.read(*p)) for p in pieces
    )


def _vocabulary(folder: Path, config: Config, generation: Config) -> Vocabulary:
    settings, path = _optional(folder / "tokenizer_config.json"), folder / "tokenizer.json"
    roles = {}
    for key, value in {**_optional(folder / "special_tokens_map.json").values, **settings.values}.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            roles[key] = text
    return Vocabulary(
        path,
        read_json(path),
        roles,
        bos=next(iter(_ids(config, "bos_token_id")), None),
        add_bos=settings.flag("add_bos_token", False) if "add_bos_token" in settings else None,
        end_tokens=frozenset(_ids(config, "eos_token_id") + _ids(generation, "eos_token_id")),
        chat_templates=_chat_templates(folder, settings),
    )


def _ids(config: Config, key: str) -> list[int]:
    value = config.values.get(key)
    return [value] if type(value) is int else config.items(key, int, [])


def _chat_templates(folder: Path, settings: Config) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").exists():
        others = sorted(folder.glob("additional_chat_templates/*.jinja"))
        return {"default": read_text(path)} | {other.stem: read_text(other) for other in others}
    if isinstance(settings.values.get("chat_template"), list):
        entries = (Config(settings.source, entry) for entry in settings.items("chat_template", dict))
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {"default": settings.text("chat_template")} if "chat_template" in settings else {}
