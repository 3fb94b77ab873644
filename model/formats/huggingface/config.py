"""Reads config.json into one spelling, whichever version of transformers wrote it."""

from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families import family_of, unsupported_architecture
from octavo.model.families.family import Family
from octavo.model.formats.files import read_json
from octavo.model.formats.huggingface import fp8
from octavo.model.formats.huggingface.heads import check_head
from octavo.model.weights.checkpoint import Config

_USUAL_SPELLINGS = {"num_local_experts": "num_experts"}


def read_config(folder: Path) -> Config:
    """Reads a folder's settings.

    It refuses what they alone show that Octavo cannot run, which spares a download of the weights.
    """
    _refuse_adapter(folder)
    path = folder / "config.json"
    stated = Config(path, read_json(path))
    # The family comes first, since the sound settings of an unknown one may look damaged.
    family = family_of(stated)
    check_head(stated, family)
    if stated.text("model_type") != family.model_type:
        stated = _unwrapped(stated)
        family = family_of(stated)
    if (method := quantization_of(stated)) not in (None, fp8.METHOD, *family.huggingface.quantizations):
        raise ModelError(path, f"unsupported quantization {method}; use the float model or a GGUF file")
    stated = stated.updated({"per_layer_config": _per_layer_config(stated, family)})

    spec = family.huggingface
    spellings = {**_USUAL_SPELLINGS, **spec.spellings}
    respelt = {spellings.get(key, key): value for key, value in stated.values.items()}
    config = Config(path, {**spec.defaults, **respelt})
    if config.values.get("use_bidirectional_attention"):
        config = config.updated({"is_causal": False})
    config = config.updated(_rope_sections(config))
    return config.updated(spec.fix_config(config))


def text_config(config: Config) -> Config:
    """Gives the settings of the text model within a multimodal one. Any other model has none."""
    return config.section("text_config")


def quantization_of(config: Config) -> str | None:
    """Names the method by which the saved weights are quantized, if they are."""
    if "quantization_config" not in config:
        return None
    return config.section("quantization_config").text("quant_method", "unknown")


def _refuse_adapter(folder: Path) -> None:
    """Refuses weights that have a PEFT adapter beside them. Nothing says whether it was merged into them."""
    if (path := folder / "adapter_config.json").exists():
        cause = (
            "unsupported: the weights beside this adapter may already have it; move the adapter's files "
            "to another folder, and give that as --lora if they do not"
        )
        raise ModelError(path, cause)


def _unwrapped(wrapper: Config) -> Config:
    """Gives a multimodal model's settings as those of its text model, whose family the wrapper must take."""
    outer_type = wrapper.text("model_type")
    config = wrapper.updated(text_config(wrapper).values)
    family = family_of(config)
    if outer_type not in family.huggingface.wrappers:
        raise unsupported_architecture(wrapper.source, f"{outer_type} around {config.text('model_type')}")
    if wrapper.flag("tie_word_embeddings", False):  # the head is the wrapper's own
        config = config.updated({"tie_word_embeddings": True})
    return config.updated({"model_type": family.model_type})


def _per_layer_config(config: Config, family: Family) -> dict[str, Any]:
    """Reads the layers' own settings, by layer numbers without the zeros that transformers pads them with."""
    if not config.values.get("per_layer_config"):
        return {}
    stated = config.section("per_layer_config")
    layers = {layer.lstrip("0") or "0": stated.section(layer).values for layer in stated.values}
    if any(setting not in family.per_layer_settings for settings in layers.values() for setting in settings):
        cause = "unsupported: per_layer_config gives some layers settings of their own"
        raise ModelError(config.source, cause)
    return layers


def _rope_sections(config: Config) -> dict[str, Any]:
    """Gathers RoPE's settings, which transformers kept in several places before version 5.

    `local_rope_parameters` has those of the sliding-window layers, if they have their own.
    """
    parameters = config.section("rope_parameters")
    rope = {
        "rope_theta": config.values.get("rope_theta"),
        "partial_rotary_factor": config.values.get("partial_rotary_factor"),
        **config.section("rope_scaling").values,
        **parameters.values,
        **parameters.section("full_attention").values,
    }
    if "original_max_position_embeddings" in config:
        rope["original_max_position_embeddings"] = config.size("original_max_position_embeddings")
    stated = Config(config.source, rope)
    rope_type = stated.text("rope_type", stated.text("type", "default"))
    if rope_type == "su" or (rope_type == "yarn" and "long_factor" in stated):  # LongRoPE's early names
        rope_type = "longrope"
    return {
        "rope_parameters": rope | {"rope_type": rope_type},
        "local_rope_parameters": parameters.section("sliding_attention").values,
    }
