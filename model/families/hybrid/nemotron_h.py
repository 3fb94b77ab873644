"""Nemotron-H, which includes Nemotron Nano 2 and Nemotron 3.

A layer is one norm and one part: Mamba-2, attention with no RoPE, an MLP with no gate, or experts.
"""

from collections.abc import Callable
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder, mamba
from octavo.model.families.layers.experts import mixture_of_experts, read_router
from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer
from octavo.model.weights.checkpoint import Checkpoint, Config

# The letters of `hybrid_override_pattern`, which is how most of the published models list their layers.
_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_EXPERT_KEYS = (
    "expert_count",
    "expert_used_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "expert_weights_norm",
    "expert_weights_scale",
    "expert_group_count",
    "expert_group_used_count",
)


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    if (activation := config.text("mamba_hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(config.source, f"unsupported activation {activation} in a Mamba layer")
    layers = LayerBuilder(checkpoint, eps=config.number("layer_norm_eps"), centered=False, activation="relu2")
    parts: dict[str, Callable[[LayerBuilder, Buffer, int], Buffer]] = {
        "linear_attention": mamba.mixer,
        "full_attention": LayerBuilder.attention,
        "mlp": _mlp,
        "moe": _experts,
    }
    x = layers.embed_tokens()
    for n, kind in enumerate(_layer_types(config)):
        x = layers.ops.add(x, parts[kind](layers, layers.norm(x, f"blk.{n}.attn_norm"), n))
    return layers.logits(x)


def _layer_types(config: Config) -> list[str]:
    return mamba.layer_types(config, others=("mlp", "moe"))


def _mlp(layers: LayerBuilder, x: Buffer, layer: int) -> Buffer:
    size = layers.checkpoint.config.for_layer(layer).size("intermediate_size")
    return layers.mlp(x, f"blk.{layer}.ffn", size, gated=False)


def _experts(layers: LayerBuilder, x: Buffer, layer: int) -> Buffer:
    checkpoint = layers.checkpoint
    checkpoint.require(f"blk.{layer}.exp_probs_b.bias")
    checkpoint.require(f"blk.{layer}.ffn_up_shexp.weight")
    router = read_router(checkpoint.config, "sigmoid", epsilon=1e-20)
    return mixture_of_experts(
        layers.ops, checkpoint, x, layer, layers.nonlinearity, router=router, gated=False
    )


def _fix_config(config: Config) -> dict[str, Any]:
    pattern = config.text("hybrid_override_pattern", "ME*-")
    types = config.items("layer_types", str, [_LETTERS.get(letter, letter) for letter in pattern])
    return {
        "layer_types": types,
        "num_hidden_layers": len(types),
        "head_dim": config.size("head_dim", config.size("attention_head_dim", 128)),
        "hidden_act": config.text("mlp_hidden_act", "relu2"),
    }


def _read_settings(config: Config, keys: Config) -> dict[str, Any]:
    """Reads each layer's type from whether it has an MLP's width, or else KV heads."""
    feed_forward = "moe" if config.optional_size("num_experts") else "mlp"
    has_width = mamba.layers_with(config, "intermediate_size")
    has_heads = mamba.layers_with(config, "num_key_value_heads")
    types = [
        feed_forward if width else "full_attention" if heads else "linear_attention"
        for width, heads in zip(has_width, has_heads, strict=True)
    ]
    return {
        **mamba.read_settings(keys),
        "layer_types": types,
        "num_key_value_heads": config.optional_size("num_key_value_heads"),
        "layer_norm_eps": config.optional_number("rms_norm_eps") or config.number("layer_norm_eps"),
        "norm_topk_prob": config.flag("norm_topk_prob", False),
    }


def _write_settings(config: Config, plan: Plan) -> dict[str, Any]:
    types = _layer_types(config)
    if "moe" in types and "mlp" in types:
        raise ModelError(config.source, "unsupported: GGUF cannot state both MLP layers and expert layers")
    sizes = {"mlp": "intermediate_size", "moe": "moe_intermediate_size"}
    widths = [config.for_layer(n).size(sizes[kind]) if kind in sizes else 0 for n, kind in enumerate(types)]
    # llama.cpp takes every MLP layer for experts if the file counts any, as transformers' defaults do.
    unused = {} if "moe" in types else dict.fromkeys(_EXPERT_KEYS)
    return mamba.write_settings(config, types) | {"feed_forward_length": widths} | unused


FAMILIES = [
    Family(
        name="Nemotron-H",
        model_type="nemotron_h",
        build=build,
        per_layer_settings=("num_key_value_heads", "intermediate_size"),
        huggingface=HuggingFaceSpec(
            spellings={
                "layers_block_type": "layer_types",
                "layer_norm_epsilon": "layer_norm_eps",
                "n_routed_experts": "num_experts",
                "mamba_num_heads": "mamba_n_heads",
                "mamba_head_dim": "mamba_d_head",
                "ssm_state_size": "mamba_d_state",
                "n_groups": "mamba_n_groups",
                "conv_kernel": "mamba_d_conv",
                "use_conv_bias": "mamba_conv_bias",
                "mamba_dt_limit": "time_step_limit",
            },
            defaults={
                "tie_word_embeddings": False,
                "max_position_embeddings": 4096,
                "num_key_value_heads": 8,
                "layer_norm_eps": 1e-5,
                "mamba_n_heads": 128,
                "mamba_d_head": 64,
                "mamba_d_state": 128,
                "mamba_n_groups": 8,
                "mamba_d_conv": 4,
                "mamba_conv_bias": True,
                "num_experts": 8,
                "num_experts_per_tok": 2,
                "norm_topk_prob": True,
                "topk_group": 1,
            },
            fix_config=_fix_config,
            prefixes=("backbone",),
            tensor_names={
                "embeddings": "token_embd",
                "norm": "attn_norm",
                "norm_f": "output_norm",
                **mamba.tensor_names("mixer"),
                "mixer.q_proj": "attn_q",
                "mixer.k_proj": "attn_k",
                "mixer.v_proj": "attn_v",
                "mixer.o_proj": "attn_output",
                "mixer.up_proj": "ffn_up",
                "mixer.down_proj": "ffn_down",
                "mixer.gate": "ffn_gate_inp",
                "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
                "mixer.experts.*.up_proj": "ffn_up",
                "mixer.experts.*.down_proj": "ffn_down",
                "mixer.experts.up_proj": "ffn_up_exps.weight",
                "mixer.experts.down_proj": "ffn_down_exps.weight",
                "mixer.shared_experts.up_proj": "ffn_up_shexp",
                "mixer.shared_experts.down_proj": "ffn_down_shexp",
                "mixer.fc1_latent_proj": "ffn_latent_down",
                "mixer.fc2_latent_proj": "ffn_latent_up",
            },
            fix_tensors=mamba.fix_tensors,
        ),
        gguf=GgufSpec(
            architecture="nemotron_h",
            variants={"nemotron_h_moe": lambda config: "moe" in _layer_types(config)},
            settings={
                **mamba.GGUF_SETTINGS,
                "norm_topk_prob": ("expert_weights_norm", bool),
                "moe_shared_expert_intermediate_size": ("expert_shared_feed_forward_length", int),
                "moe_latent_size": ("moe_latent_size", int),
            },
            interleaves_rope=True,  # though there is none
            read_settings=_read_settings,
            write_settings=_write_settings,
            write_tensors=mamba.check_biases,
        ),
    )
]
