"""EmbeddingGemma 2: Gemma 4's layers attending both ways, and then a projection to the embedding's width.

A layer's own input is projected from the token's embedding, with no table, and no layer shares its keys.
"""

from typing import Any

from octavo.model.families.decoders import gemma4
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import two_sided
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint, Config


def build(checkpoint: Checkpoint) -> Plan:
    layers = gemma4.Gemma4Layers(checkpoint, causal=False)
    x = layers.norm(layers.ops.select_rows(layers.hidden_states()), "output_norm")
    layers.linear(x, "output", checkpoint.config.size("embedding_dim"))
    return layers.ops.finish(layers.context_length)


def _fix_config(config: Config) -> dict[str, Any]:
    """Does as for Gemma 4, but the full layers always have their own KV heads, and the window is a radius."""
    changes = gemma4.fix_config(config)
    if not config.values.get("per_layer_config"):
        for layer, kind in enumerate(changes["layer_types"]):
            if kind == "full_attention":
                kv_heads = config.size("num_global_key_value_heads", 1)
                changes["per_layer_config"][str(layer)]["num_key_value_heads"] = kv_heads
    return changes | {"sliding_window": two_sided.from_width(2 * config.size("sliding_window"))}


def _read_gguf_settings(config: Config, keys: Config) -> dict[str, Any]:
    return two_sided.read_gguf_settings(config, keys) | gemma4.read_settings(config, keys)


def _write_gguf_settings(config: Config, plan: Plan) -> dict[str, Any]:
    return gemma4.write_settings(config, plan) | two_sided.write_gguf_settings(config)


FAMILIES = [
    Family(
        name="EmbeddingGemma 2",
        model_type="embedding_gemma2_text",
        build=build,
        per_layer_settings=gemma4.PER_LAYER_SETTINGS,
        huggingface=HuggingFaceSpec(
            wrappers=("embedding_gemma2",),
            defaults={
                "vocab_size": 262144,
                "hidden_size": 512,
                "intermediate_size": 2048,
                "num_hidden_layers": 24,
                "num_attention_heads": 4,
                "num_key_value_heads": 2,
                "head_dim": 256,
                "max_position_embeddings": 262144,
                "rope_theta": 1e6,
                "sliding_window": 512,
                "hidden_size_per_layer_input": 512,
                "embedding_dim": 768,
                "attention_k_eq_v": False,
            },
            fix_config=_fix_config,
            tensor_names={
                **gemma4.TENSOR_NAMES,
                "ple.per_layer_model_projection": "per_layer_model_proj",
                "ple.per_layer_projection_norm": "per_layer_proj_norm",
                "ple_block.per_layer_input_gate": "inp_gate",
                "ple_block.per_layer_projection": "proj",
                "ple_block.post_per_layer_input_norm": "post_norm",
                "embedding_projection": "output",
            },
        ),
        gguf=GgufSpec(
            architecture="gemma-embedding2",
            settings={**gemma4.GGUF_SETTINGS, "embedding_dim": ("embedding_length_out", int)},
            read_settings=_read_gguf_settings,
            write_settings=_write_gguf_settings,
        ),
    )
]
