"""Qwen2, which is Llama with biases on Q, K and V. Qwen3 and Qwen3-MoE have a norm on each head instead."""

from octavo.model.families.decoders import llama
from octavo.model.families.encoders import qwen3_reranker
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint


def build_qwen2(checkpoint: Checkpoint) -> Plan:
    for layer in range(checkpoint.config.size("num_hidden_layers")):
        if f"blk.{layer}.attn_qkv.bias" not in checkpoint:
            checkpoint.require(f"blk.{layer}.attn_q.bias")
    return _build(checkpoint)


def build_qwen3(checkpoint: Checkpoint) -> Plan:
    for layer in range(checkpoint.config.size("num_hidden_layers")):
        checkpoint.require(f"blk.{layer}.attn_q_norm.weight")
    return _build(checkpoint)


def _build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    # The configuration states a sliding window even when it is off.
    uses_window = config.flag("use_sliding_window", False)
    first_sliding = 0 if "num_experts_per_tok" in config else config.optional_size("max_window_layers") or 0
    return llama.build(checkpoint, is_sliding=lambda layer: uses_window and layer >= first_sliding)


_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}

FAMILIES = [
    Family(
        name="Qwen2",
        model_type="qwen2",
        build=build_qwen2,
        huggingface=HuggingFaceSpec(defaults=_DEFAULTS),
        gguf=GgufSpec(architecture="qwen2"),
    ),
    Family(
        name="Qwen3",
        model_type="qwen3",
        build=lambda checkpoint: qwen3_reranker.with_score(build_qwen3(checkpoint), checkpoint),
        fix_checkpoint=qwen3_reranker.fix_checkpoint,
        huggingface=HuggingFaceSpec(defaults=_DEFAULTS | {"head_dim": 128}),
        gguf=GgufSpec(
            architecture="qwen3",
            read_settings=qwen3_reranker.read_settings,
            write_settings=qwen3_reranker.write_settings,
        ),
    ),
    Family(
        name="Qwen3-MoE",
        model_type="qwen3_moe",
        build=build_qwen3,
        huggingface=HuggingFaceSpec(defaults=_DEFAULTS | {"norm_topk_prob": False}),
        gguf=GgufSpec(architecture="qwen3moe"),
    ),
]
