"""Gemma 4 in its three forms: as E2B, as the dense 12B, and as 26B-A4B."""

from tests.golden.case import EVERY_BACKEND, SLIDING, VOCAB_SIZE, Case, Conversion, rope
from tests.support.json_files import edit_json

ROPES = {
    "full_attention": rope("proportional", partial_rotary_factor=0.25)["rope_parameters"],
    "sliding_attention": rope("default", rope_theta=50.0)["rope_parameters"],
}
GEMMA4 = SLIDING | {"global_head_dim": 64, "rope_parameters": ROPES, "final_logit_softcapping": 3.0}
# Two sliding layers store keys and values, and the one that shares must read the later.
SHARING = {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
K_EQUALS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}
# With two KV heads in a full layer, tensor shards divide the projection that keys and values share.
MOE = K_EQUALS_V | EXPERTS | {"num_key_value_heads": 4, "num_global_key_value_heads": 2}


def tweak(name, values):
    if name.endswith("q_norm.weight"):  # nothing else scales the scores
        return values / 4
    if name.endswith("router.scale"):
        return values * 16
    if "embed_tokens_per_layer" in name:  # exact in Q8_0, as which an export stores it
        values[:, ::32] = 127 / 128
    return values


def as_gemma4(folder):
    """The converter knows the unified model only with its wrapper."""
    edit_json(folder / "config.json", architectures=["Gemma4ForCausalLM"])


CASES = {
    "gemma4": Case(
        "gemma4_text",
        GEMMA4 | SHARING,
        tweak=tweak,
        conversions={"": Conversion(), "fused": Conversion(flags=("--fuse-qkv",))},
        defaults=SHARING | {"global_head_dim": 64},
    ),
    "gemma4-dense": Case(
        "gemma4_unified_text",
        GEMMA4 | K_EQUALS_V,
        tweak=tweak,
        conversions={"": Conversion(prepare=as_gemma4)},
        defaults=K_EQUALS_V | {"global_head_dim": 64},
        backends=EVERY_BACKEND,
    ),
    "gemma4-moe": Case(
        "gemma4",
        {"text_config": GEMMA4 | MOE | {"hidden_size_per_layer_input": 0}},
        auto_class="AutoModelForImageTextToText",
        tweak=tweak,
        export="differs",  # the converter leaves the experts' gates and ups fused
    ),
}
