"""SmolLM3: Llama with no RoPE in every fourth layer."""

from typing import Any

from octavo.model.families.decoders import llama
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.plan import Plan
from octavo.model.plan.ops import Rotary
from octavo.model.weights.checkpoint import Checkpoint, Config


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    listed = config.items("no_rope_layers", int, [])  # despite its name, 1 means that a layer has RoPE
    interval = config.size("no_rope_layer_interval", 4)
    uses_window = config.flag("use_sliding_window", False)

    def has_rope(layer: int) -> bool:
        return bool(listed[layer] if layer < len(listed) else (layer + 1) % interval)

    return llama.build(
        checkpoint, is_sliding=lambda layer: uses_window and not has_rope(layer), has_rope=has_rope
    )


def _read_settings(config: Config, keys: Config) -> dict[str, Any]:
    return {"no_rope_layers": [int(has_rope) for has_rope in keys.items("attention.rope_pattern", bool, [])]}


def _write_settings(config: Config, plan: Plan) -> dict[str, Any]:
    rotated = {op.out for op in plan.ops if isinstance(op, Rotary)}
    return {"attention.rope_pattern": [op.q in rotated for op in plan.attentions()]}


FAMILIES = [
    Family(
        name="SmolLM3",
        model_type="smollm3",
        build=build,
        huggingface=HuggingFaceSpec(defaults={"rope_theta": 2e6}),
        gguf=GgufSpec(
            architecture="smollm3",
            interleaves_rope=True,
            read_settings=_read_settings,
            write_settings=_write_settings,
        ),
    )
]
