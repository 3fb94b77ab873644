"""LFM2, its mixture of experts, and LFM3."""

from tests.golden.case import EPSILON, SIZES, Case, rope

# LFM2's heads always share the width. The last layer is a convolution, which must see every row.
LFM2 = {key: value for key, value in SIZES.items() if key != "head_dim"} | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "norm_eps": EPSILON,
    **rope("default"),
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "num_dense_layers": 1}
LFM3 = SIZES | {
    "num_hidden_layers": 5,
    "norm_eps": EPSILON,
    "sliding_window": 13,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    },
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def wrapped(model_type, text_config):
    """A model that also sees images. The converter would drop what its text model has of its own."""
    return Case(
        model_type,
        {"text_config": text_config | {"pad_token_id": None}, "vision_config": TOWER},
        auto_class="AutoModelForImageTextToText",
        conversions={},
        backends=("numpy",),
        export="refused",
    )


CASES = {
    # Two thirds of 300, rounded up, make an MLP of 256.
    "lfm2": Case("lfm2", LFM2 | {"intermediate_size": 300}, defaults={"full_attn_idxs": [1]}),
    "lfm2-vl": wrapped(
        "lfm2_vl",
        LFM2
        | {"conv_bias": True, "conv_L_cache": 4, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 32},
    ),
    "lfm2-moe": Case(
        "lfm2_moe", LFM2 | EXPERTS, defaults={"layer_types": LFM2["layer_types"], "num_dense_layers": 1}
    ),
    "lfm2-moe-unbiased": Case(
        "lfm2_moe",
        LFM2 | EXPERTS | {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
        conversions={},
        backends=("numpy",),
        export="refused",
    ),
    "lfm3": Case("lfm3", LFM3, defaults={}),
    "lfm3-vl": wrapped("lfm3_vl", LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False}),
}
