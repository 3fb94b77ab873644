"""A GGUF's settings, read as llama.cpp reads them and spelt as the checkpoint spells them."""

from typing import Any

from octavo.model.errors import ModelError
from octavo.model.formats.gguf import keys as gguf_keys
from octavo.model.formats.huggingface.config import GEMMA_2
from octavo.model.weights.checkpoint import Config, supported_family
from octavo.model.weights.tensor import Tensor

_FAMILIES = {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
_LARGEST_GEMMAS = {("gemma2", 46), ("gemma3", 62)}  # by their layers; no key says that their scores differ
_GRANITE_SCALES = ("embedding_multiplier", "attention_multiplier", "residual_multiplier")


def read_config(metadata: Config, tensors: dict[str, Tensor]) -> Config:
    """Refuses a file that is sound, but holds no model that Octavo runs."""
    if (kind := metadata.text("general.type", "model")) != "model":
        raise ModelError(metadata.source, f"unsupported: this GGUF is of type {kind}, not a model")
    architecture = metadata.text("general.architecture")
    family = supported_family(metadata.source, _FAMILIES.get(architecture, architecture))
    if "prism.hadamard.version" in metadata:
        raise ModelError(
            metadata.source, "unsupported: its weights expect a Hadamard transform of their inputs"
        )
    if "token_embd.weight" not in tensors:
        raise ModelError(metadata.source, "missing tensor token_embd.weight")

    own = metadata.under(f"{architecture}.")
    values = {ours: _for_all_layers(own, key) for ours, (key, _) in gguf_keys.SETTINGS.items()}
    values["model_type"] = family
    values["vocab_size"] = tensors["token_embd.weight"].rows
    values["is_causal"] = own.flag("attention.causal", True)
    values["tie_word_embeddings"] = own.flag("octavo.generates", True)
    values["rope_parameters"] = _rope(own, "rope_factors_long.weight" in tensors)
    values["local_rope_parameters"] = {"rope_theta": own.values.get("rope.freq_base_swa")}
    values["no_rope_layers"] = [int(rotates) for rotates in own.items("attention.rope_pattern", bool, [])]
    if "token_types.weight" in tensors:
        values["type_vocab_size"] = tensors["token_types.weight"].rows
    pattern = own.values.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        values["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    else:
        values["sliding_window_pattern"] = pattern

    stated = Config(own.source, values)
    head_size = stated.size("head_dim", stated.size("hidden_size") // stated.size("num_attention_heads"))
    if (value_size := own.size("attention.value_length", head_size)) != head_size:
        cause = f"unsupported: a head has {head_size} elements in its keys and {value_size} in its values"
        raise ModelError(own.source, cause)
    if architecture == "granite":
        return Config(own.source, values | _granite(stated, own, head_size))
    if architecture.startswith("gemma"):
        return Config(own.source, values | _gemma(stated, architecture))
    return stated


def ignored_settings(own: Config) -> list[str]:
    """Notes for the user. `own` holds the keys under the architecture's name."""
    if gguf_keys.YARN_ATTN_FACTOR not in own:
        return []
    return [f"The file's {gguf_keys.YARN_ATTN_FACTOR} is ignored, as llama.cpp ignores it."]


def _for_all_layers(own: Config, key: str) -> Any:
    """A setting that GGUF may state once, or as a list with an entry for each layer."""
    value = own.values.get(key)
    if not isinstance(value, list) or not value:
        return value
    if any(entry != value[0] for entry in value):
        raise ModelError(own.source, f"unsupported: {key} differs from layer to layer: {value!r:.60}")
    return value[0]


def _rope(own: Config, has_long_factors: bool) -> dict[str, Any]:
    rope = {ours: own.values.get(key) for ours, (key, _) in gguf_keys.ROPE.items()}
    rope["factor"] = rope["factor"] or own.values.get("rope.scale_linear") or None
    kind = own.text("rope.scaling.type", "linear" if rope["factor"] else "none")
    if has_long_factors:
        kind = "longrope"
    if kind == "longrope" and rope["magnitude_factor"] is not None:
        rope["attention_factor"] = 1.0  # llama.cpp derives none, so the stated one is the whole magnitude
    return rope | {"rope_type": "default" if kind == "none" else kind}


def _granite(stated: Config, own: Config, head_size: int) -> dict[str, Any]:
    """To llama.cpp a scale of 0 is none, and scores with none are scaled as in Llama."""
    if not own.flag("rope.scaling.finetuned", True):  # llama.cpp's switch for RoPE in this family
        raise ModelError(own.source, "unsupported: a Granite with no RoPE")
    scales = {key: stated.optional_number(key) for key in _GRANITE_SCALES}
    scales["attention_multiplier"] = scales["attention_multiplier"] or max(head_size, 1) ** -0.5
    return scales


def _gemma(stated: Config, architecture: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if architecture == "gemma2":
        values = {key: default for key, default in GEMMA_2.items() if key not in stated}
    if (architecture, stated.size("num_hidden_layers")) in _LARGEST_GEMMAS:
        values["query_pre_attn_scalar"] = stated.size("hidden_size") / stated.size("num_attention_heads")
    elif scale := stated.optional_number("attention_multiplier"):
        values["query_pre_attn_scalar"] = scale**-2
    return values
