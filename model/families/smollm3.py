"""SmolLM3: Llama with no position embedding in every fourth layer."""

from octavo.model.families import llama
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    listed = config.items("no_rope_layers", int, [])  # despite its name, 1 means that a layer has RoPE
    interval = config.size("no_rope_layer_interval", 4)

    def rotates(layer: int) -> bool:
        return bool(listed[layer] if layer < len(listed) else (layer + 1) % interval)

    sliding = config.flag("use_sliding_window", False)
    return llama.build(checkpoint, slides=lambda layer: sliding and not rotates(layer), rotates=rotates)
