"""Reads a GGUF's settings as llama.cpp reads them, and spells them as the checkpoint does."""

from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families import family_in_gguf, unsupported_architecture
from octavo.model.families.family import Family
from octavo.model.families.layers import head_size_of
from octavo.model.formats.gguf import keys
from octavo.model.weights.checkpoint import Config
from octavo.model.weights.tensor import Tensor

_MAX_DRAFT_LAYERS = 64


def read_config(metadata: Config, tensors: dict[str, Tensor]) -> Config:
    """Reads the settings, and refuses a file that is sound but holds no model that Octavo runs."""
    if (kind := metadata.text("general.type", "model")) != "model":
        remedy = "; give its base as MODEL, and this file as --lora" if kind == "adapter" else ""
        raise ModelError(metadata.source, f"unsupported: this GGUF is of type {kind}, not a model{remedy}")
    # The family comes first, since the sound settings of an unknown one may look damaged.
    architecture = metadata.text("general.architecture")
    family = family_in_gguf(architecture)
    if family is None:
        raise unsupported_architecture(metadata.source, architecture)
    if "prism.hadamard.version" in metadata:
        cause = "unsupported: its weights expect a Hadamard transform of their inputs"
        raise ModelError(metadata.source, cause)
    if "token_embd.weight" not in tensors:
        raise ModelError(metadata.source, "missing tensor token_embd.weight")

    hparams = read_hparams(metadata)
    values = _usual_settings(hparams, family)
    values["model_type"] = family.model_type
    values["gguf_architecture"] = architecture
    values["vocab_size"] = tensors["token_embd.weight"].rows
    values["is_causal"] = hparams.flag("attention.causal", True)
    values["tie_word_embeddings"] = hparams.flag("octavo.generates", True)
    values["rope_parameters"] = _rope(hparams, "rope_factors_long.weight" in tensors)
    if "token_types.weight" in tensors:
        values["type_vocab_size"] = tensors["token_types.weight"].rows
    pattern = hparams.values.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        values["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    else:
        values["sliding_window_pattern"] = pattern

    config = Config(metadata.source, values)
    head_size = head_size_of(config)
    if (value_size := hparams.size("attention.value_length", head_size)) != head_size:
        cause = f"unsupported: a head has {head_size} elements in its keys and {value_size} in its values"
        raise ModelError(metadata.source, cause)
    return config.updated(family.gguf.read_settings(config, hparams))


def read_hparams(metadata: Config) -> Config:
    """Gives the model's hyperparameters: the keys that start with the architecture's name, without it.

    The layers of a draft head are left out of `block_count`, and of each list with an entry for each layer.
    """
    hparams = _stated_hparams(metadata)
    if not (drafts := draft_layers(metadata)):
        return hparams
    lists = {
        key: value[: drafts.start]
        for key, value in hparams.values.items()
        if isinstance(value, list) and len(value) == drafts.stop and not key.startswith("rope.")
    }
    return hparams.updated(lists | {"block_count": drafts.start})


def draft_layers(metadata: Config) -> range:
    """Gives the numbers of the last layers, which are a draft head and not the model's own."""
    hparams = _stated_hparams(metadata)
    if not (drafts := hparams.optional_size("nextn_predict_layers")):
        return range(0)
    count = hparams.size("block_count")
    if drafts >= count or drafts > _MAX_DRAFT_LAYERS:
        raise ModelError(metadata.source, f"unsupported: {drafts} of its {count} layers are a draft head")
    return range(count - drafts, count)


def _stated_hparams(metadata: Config) -> Config:
    return metadata.under(f"{metadata.text('general.architecture')}.")


def notes_on_ignored_settings(hparams: Config) -> list[str]:
    if keys.YARN_ATTN_FACTOR not in hparams:
        return []
    return [f"The file's {keys.YARN_ATTN_FACTOR} is ignored, as llama.cpp ignores it."]


def _usual_settings(hparams: Config, family: Family) -> dict[str, Any]:
    """Reads the settings that have a key each. GGUF may state one as a list with an entry for each layer.

    Where the entries differ, they go to `per_layer_config`, and the model's own value is the largest.
    """
    values: dict[str, Any] = {}
    per_layer: dict[str, dict[str, Any]] = {}
    for setting, (key, kind) in {**keys.SETTINGS, **family.gguf.settings}.items():
        value = hparams.values.get(key)
        if not isinstance(value, list) or not value:
            values[setting] = value
        elif all(entry == value[0] for entry in value):
            values[setting] = value[0]
        elif setting not in family.per_layer_settings:
            raise ModelError(hparams.source, f"unsupported: {key} differs from layer to layer: {value!r:.60}")
        elif len(value) != hparams.size("block_count"):
            raise ModelError(hparams.source, f"damaged: {key} does not have one entry for each layer")
        else:
            values[setting] = max(hparams.items(key, kind))
            for layer, entry in enumerate(value):
                per_layer.setdefault(str(layer), {})[setting] = entry
    return values | {"per_layer_config": per_layer}


def _rope(hparams: Config, has_long_factors: bool) -> dict[str, Any]:
    rope = {setting: hparams.values.get(key) for setting, (key, _) in keys.ROPE.items()}
    rope["factor"] = rope["factor"] or hparams.values.get("rope.scale_linear") or None
    rope_type = hparams.text("rope.scaling.type", "linear" if rope["factor"] else "none")
    if has_long_factors:
        rope_type = "longrope"
    if rope_type == "longrope" and rope["magnitude_factor"] is not None:
        rope["attention_factor"] = 1.0  # llama.cpp derives none, so the stated one is the whole magnitude
    return rope | {"rope_type": "default" if rope_type == "none" else rope_type}
