"""The families with Mamba-2 layers, and the Granites that lead up to them."""

import json

import numpy as np

from tests.golden.case import EPSILON, SIZES, SMALL, Case, Conversion, rope
from tests.support.json_files import edit_json, write_json


def long_memory(name, values):
    """Spreads the heads' rates of decay, so that some remember the whole text and others a token or two."""
    return np.round(np.linspace(-5, 1, len(values)) * 8) / 8 if name.endswith("A_log") else values


def granite_as_published(folder):
    """The converter knows only the older names of the layer types."""
    older = {"linear_attention": "mamba", "full_attention": "attention"}
    types = json.loads((folder / "config.json").read_text())["layer_types"]
    edit_json(folder / "config.json", layer_types=[older[each] for each in types])


def nemotron_as_published(folder):
    """Puts a pattern in place of the list of layers, and keeps the experts' settings only if it has any."""
    config = json.loads((folder / "config.json").read_text())
    letters = {"linear_attention": "M", "full_attention": "*", "moe": "E", "mlp": "-"}
    pattern = "".join(letters[each] for each in config.pop("layers_block_type"))
    if "E" not in pattern:
        of_experts = ("expert", "moe_", "topk", "routed")
        config = {key: value for key, value in config.items() if not any(word in key for word in of_experts)}
        del config["n_group"]
    config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    write_json(folder / "config.json", config | {"time_step_limit": [0.0, float("inf")]})


def nemotron_for_converter(folder):
    """Hides the model's type, or transformers fills in experts, and the converter takes an MLP for Mamba."""
    nemotron_as_published(folder)
    edit_json(folder / "config.json", model_type="unknown")


GRANITE = {key: value for key, value in SMALL.items() if key != "head_dim"} | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 8.0,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32}
SHARED = {"shared_intermediate_size": 96}
DENSE = SHARED | {"num_local_experts": 0, "num_experts_per_tok": 0}
ATTENTION_ONLY = {"layer_types": ["full_attention"] * 2}
WITH_ROPE = rope("default") | {"position_embedding_type": "rope"}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 24,
    "mamba_chunk_size": 16,
}
NEMOTRON = SIZES | {
    "hidden_size": 64,  # which the heads' sizes do not follow from
    "layer_norm_epsilon": EPSILON,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
}
NEMOTRON_EXPERTS = {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
GRANITE_4 = {
    "tweak": long_memory,
    "conversions": {"": Conversion(prepare=granite_as_published)},
    "export_omits": ("hybrid.rope.dimension_count",),
}
NEMOTRON_H = {
    "tweak": long_memory,
    "conversions": {"": Conversion(prepare=nemotron_for_converter)},
    "export_omits": (".rope.dimension_count", ".rope.scaling.finetuned", ".expert_shared_count"),
}
NOT_CONVERTED = {"tweak": long_memory, "conversions": {}, "backends": ("numpy",)}

CASES = {
    "granitemoe": Case("granitemoe", GRANITE | EXPERTS, defaults={}, backends=("numpy",)),
    "granitemoeshared": Case(
        "granitemoeshared", GRANITE | EXPERTS | SHARED, defaults=SHARED, backends=("numpy",)
    ),
    "granite4": Case(
        "granitemoehybrid", GRANITE | DENSE | ATTENTION_ONLY | WITH_ROPE, backends=("numpy",), **GRANITE_4
    ),
    "granite4-moe": Case(
        "granitemoehybrid",
        GRANITE | EXPERTS | SHARED | ATTENTION_ONLY | WITH_ROPE,
        backends=("numpy",),
        **GRANITE_4,
    ),
    "granite4-h": Case("granitemoehybrid", GRANITE | DENSE | HYBRID, backends=("numpy",), **GRANITE_4),
    "granite4-h-moe": Case(
        "granitemoehybrid",
        GRANITE | EXPERTS | SHARED | HYBRID | {"mamba_n_groups": 2, "tie_word_embeddings": True},
        defaults=SHARED | HYBRID | {"mamba_n_groups": 2},
        **GRANITE_4,
    ),
    # The converter gives RoPE to exactly those models that have no Mamba layer.
    "granite4-h-rope": Case(
        "granitemoehybrid",
        GRANITE | DENSE | HYBRID | WITH_ROPE | {"intermediate_size": 32, "mamba_expand": 3},
        export="refused",
        **NOT_CONVERTED,
    ),
    "granite4-nope": Case(
        "granitemoehybrid", GRANITE | DENSE | ATTENTION_ONLY, export="differs", **NOT_CONVERTED
    ),
    "nemotron-h": Case(
        "nemotron_h",
        NEMOTRON | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention"]},
        backends=("numpy",),
        **NEMOTRON_H,
    ),
    "nemotron-h-moe": Case(
        "nemotron_h",
        NEMOTRON | NEMOTRON_EXPERTS,
        defaults={
            key: (NEMOTRON | NEMOTRON_EXPERTS)[key]
            for key in (
                "layers_block_type",
                "mamba_num_heads",
                "mamba_head_dim",
                "ssm_state_size",
                "n_groups",
                "moe_shared_expert_intermediate_size",
            )
        },
        **NEMOTRON_H,
    ),
    "nemotron-h-latent": Case(
        "nemotron_h",
        NEMOTRON | NEMOTRON_EXPERTS | {"moe_latent_size": 32, "n_group": 2, "norm_topk_prob": False},
        backends=("numpy",),
        **NEMOTRON_H,
    ),
    # GGUF has no key for the limits, and llama.cpp cannot run both MLP layers and expert layers.
    "nemotron-h-odd": Case(
        "nemotron_h",
        NEMOTRON
        | NEMOTRON_EXPERTS
        | {
            "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
            "time_step_limit": [0.3, 1.1],
            "conv_kernel": 3,
            "use_conv_bias": False,
            "use_bias": True,
            "mlp_bias": True,
        },
        export="refused",
        **NOT_CONVERTED,
    ),
}
