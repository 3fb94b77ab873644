"""config.json in one spelling, whichever version of transformers wrote it."""

from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.formats.files import read_json
from octavo.model.formats.huggingface.heads import check_head
from octavo.model.weights.checkpoint import Config, supported_family

_OTHER_SPELLINGS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "layer_norm_eps",
    "num_local_experts": "num_experts",
}
_ROPE_TYPES = {"su": "longrope"}

# What transformers assumes of a key that is absent, where that differs from what architectures assume.
GEMMA_2 = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "sliding_window": 4096}
_GEMMA = {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096, "num_attention_heads": 8}
_QWEN = {"sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "phi3": {"rms_norm_eps": 1e-5},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN | {"norm_topk_prob": False},
    "smollm3": {"rope_theta": 2e6},
    "gemma": {"head_dim": 256},
    "gemma2": _GEMMA | GEMMA_2,
    "gemma3_text": _GEMMA
    | {"num_key_value_heads": 4, "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6},
}


def read_config(folder: Path) -> Config:
    """Refuses what the settings alone show that Octavo cannot run, which spares a download of the weights."""
    refuse_adapter(folder)
    path = folder / "config.json"
    config = Config(path, read_json(path))
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "unknown")
        raise ModelError(path, f"unsupported quantization {method}; use the float model or a GGUF file")
    values = dict(config.values)
    if config.text("model_type") == "gemma3":  # also sees images, and Octavo runs its text model
        values |= {**config.section("text_config").values, "model_type": "gemma3_text"}
    family = supported_family(path, values["model_type"])
    check_head(config)
    if values.get("per_layer_config"):
        raise ModelError(path, "unsupported: per_layer_config gives some layers settings of their own")
    values = _DEFAULTS.get(family, {}) | {
        _OTHER_SPELLINGS.get(key, key): value for key, value in values.items()
    }
    if family == "gemma":  # they say "gelu", but were trained with the approximation
        values["hidden_act"] = "gelu_pytorch_tanh"
    elif family.startswith("gemma"):
        values["hidden_act"] = values.get("hidden_activation")
    elif family == "llama":  # one that was made from a Mistral may state a window, which transformers ignores
        values["sliding_window"] = None
    if values.get("use_bidirectional_attention"):
        values["is_causal"] = False
    return Config(path, values | _rope(Config(path, values)))


def refuse_adapter(folder: Path) -> None:
    """Refuses a folder with a PEFT adapter, which transformers would apply to the weights."""
    if (path := folder / "adapter_config.json").exists():
        cause = (
            "unsupported: Octavo cannot apply an adapter; merge it with PEFT's merge_and_unload, "
            "or remove this file to run the weights without it"
        )
        raise ModelError(path, cause)


def _rope(config: Config) -> dict[str, Any]:
    """transformers 5 gathers under `rope_parameters` what earlier versions kept in several places."""
    new = config.section("rope_parameters")
    rope = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope |= {**config.section("rope_scaling").values, **new.values, **new.section("full_attention").values}
    if "original_max_position_embeddings" in config:
        rope["original_max_position_embeddings"] = config.size("original_max_position_embeddings")
    stated = Config(config.source, rope)
    kind = stated.text("rope_type", stated.text("type", "default"))
    # Early Phi-3 files call LongRoPE "yarn".
    rope["rope_type"] = (
        "longrope" if kind == "yarn" and "long_factor" in stated else _ROPE_TYPES.get(kind, kind)
    )
    local = {
        "rope_theta": config.values.get("rope_local_base_freq"),
        **new.section("sliding_attention").values,
    }
    return {"rope_parameters": rope, "local_rope_parameters": local}
