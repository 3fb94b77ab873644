"""Qwen3.5, dense and with experts."""

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.golden.case import SMALL, TOKEN_IDS, Case, Conversion, rope

# Six value heads share two key heads, so that the two orders of the value heads differ from their inverses.
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_conv_kernel_dim": 3,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 16,
    **rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
TOWER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 96,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
DENSE = SMALL | DELTA_NET
MOE = {key: value for key, value in (DENSE | EXPERTS).items() if key != "intermediate_size"}
STATED = {key: value for key, value in DELTA_NET.items() if key.startswith(("linear", "layer_types"))}
NO_DRAFT_HEAD = Conversion(flags=("--no-mtp",))
# The converter fuses a dense model's projections now. Files from before that are as this one.
UNFUSED = Conversion(flags=("--no-mtp",), attributes={"_SHARED_INPUT_MERGES": ()})


def slow_decay(name, values):
    """Lets a state last for many tokens, and keeps the one norm that multiplies by w itself near 1."""
    if name.endswith("A_log"):
        return np.round(values * 4 * 16) / 16 - 2
    return values + 1 if name.endswith("linear_attn.norm.weight") else values


def add_draft_head(folder):
    """Adds the `mtp` tensors of the published models, which transformers neither makes nor reads."""
    weights = load_file(folder / "model.safetensors")
    shapes = {
        f"layers.0.{name.partition('.layers.1.')[2]}": values.shape
        for name, values in weights.items()
        if ".layers.1." in name
    }
    shapes |= {f"{name}.weight": (96,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["fc.weight"] = (96, 192)
    weights |= {f"mtp.{name}": np.zeros(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def case(model_type, settings, **options):
    return Case(model_type, settings, zero_centered_norms=True, tweak=slow_decay, **options)


def as_published(model_type, text):
    """Inside a model that also sees images, and with a draft head."""
    return case(
        model_type,
        {"text_config": text | TOKEN_IDS | {"mtp_num_hidden_layers": 1}, "vision_config": TOWER},
        auto_class="AutoModelForImageTextToText",
        prepare=add_draft_head,
        backends=("numpy",),
        export="differs",
    )


# Those with a draft head come first, since the converter remembers --no-mtp until its process ends.
CASES = {
    "qwen3_5-published": as_published("qwen3_5", DENSE | {"linear_num_value_heads": 2}),
    "qwen3_5_moe-published": as_published("qwen3_5_moe", MOE),
    "qwen3_5": case(
        "qwen3_5_text", DENSE, conversions={"": UNFUSED, "fused": NO_DRAFT_HEAD}, defaults=STATED
    ),
    "qwen3_5_moe": case("qwen3_5_moe_text", MOE, conversions={"": NO_DRAFT_HEAD}, defaults=STATED | EXPERTS),
}
