"""Qwen2, Qwen3 and Qwen3-MoE. Their configurations state a sliding window even when it is off."""

from octavo.model.architectures import llama
from octavo.model.checkpoint import Checkpoint
from octavo.model.plan import Plan


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    sliding = config.flag("use_sliding_window", False)
    first = 0 if "num_experts_per_tok" in config else config.optional_size("max_window_layers") or 0
    return llama.build(checkpoint, slides=lambda layer: sliding and layer >= first)
