"""Qwen2, Qwen3 and Qwen3-MoE. Their configurations state a sliding window even when it is off."""

from octavo.model.families import llama
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    part = "attn_q.bias" if config.text("model_type") == "qwen2" else "attn_q_norm.weight"
    for layer in range(config.size("num_hidden_layers")):
        if part != "attn_q.bias" or f"blk.{layer}.attn_qkv.bias" not in checkpoint:
            checkpoint.require(f"blk.{layer}.{part}")
    sliding = config.flag("use_sliding_window", False)
    first = 0 if "num_experts_per_tok" in config else config.optional_size("max_window_layers") or 0
    return llama.build(checkpoint, slides=lambda layer: sliding and layer >= first)
