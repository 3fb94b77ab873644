"""Llama, GPT-2, and the decoders that are made of the same ops."""

from functools import partial

from tests.golden.case import (
    EPSILON,
    EVERY_BACKEND,
    SIZES,
    SLIDING,
    SMALL,
    VOCAB_SIZE,
    Case,
    Conversion,
    rope,
)
from tests.support.json_files import edit_json

decoder = partial(Case, backends=EVERY_BACKEND)
gemma = partial(decoder, zero_centered_norms=True)
# One that differs from another only in constants, which every back end takes from the plan.
variant = partial(Case, backends=("numpy",))

ALSO_FUSED = {"": Conversion(), "fused": Conversion(flags=("--fuse-qkv",))}
GPT2_SIZES = {"vocab_size": VOCAB_SIZE, "n_embd": 96, "n_layer": 2, "n_head": 2, "n_positions": 256}
GPT2 = GPT2_SIZES | {"layer_norm_epsilon": EPSILON}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts_per_tok": 2}
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 1}
GEMMA = SLIDING | {"query_pre_attn_scalar": 32}
LAYERED_ROPE = {
    "full_attention": rope("linear", factor=8.0)["rope_parameters"],
    "sliding_attention": rope("default", rope_theta=50.0)["rope_parameters"],
}
GRANITE = {
    "hidden_size": 128,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 8.0,
}
PHI = {key: value for key, value in SLIDING.items() if key != "head_dim"} | {
    "hidden_size": 128,
    "original_max_position_embeddings": 32,
}
LONGROPE = {
    f"{length}_factor": [1 + n * step for n in range(12)] for length, step in (("short", 0.1), ("long", 0.7))
}


def state_n_ctx(folder):
    """The converter reads GPT-2's context from a key that transformers no longer writes."""
    edit_json(folder / "config.json", n_ctx=256)


CASES = {
    "llama": decoder(
        "llama",
        SIZES | {"tie_word_embeddings": True},
        extras=lambda model, tokens: {"hidden": model.model(tokens).last_hidden_state[0]},
        defaults={},
    ),
    "llama-biases": decoder(
        "llama",
        # Llama has no sliding window, whatever its configuration says.
        SMALL | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1, "sliding_window": 13},
        conversions=ALSO_FUSED,
    ),
    "llama-linear-rope": decoder("llama", SMALL | rope("linear", factor=4.0)),
    "llama-llama3-rope": decoder("llama", SMALL | rope("llama3", factor=8.0, **LLAMA3)),
    # transformers ignores `attn_factor`, which some published configurations have.
    "llama-yarn": decoder("llama", SMALL | rope("yarn", **YARN, attn_factor=0.878)),
    "llama-yarn-ramp": variant(
        "llama", SMALL | rope("yarn", **YARN, beta_fast=4.0, beta_slow=0.5, truncate=False)
    ),
    "llama-yarn-magnitude": variant(
        "llama", SMALL | rope("yarn", **YARN, attention_factor=0.9), conversions={}
    ),
    "llama-yarn-mscale": variant(
        "llama",
        # So long an original context that the usual ramp starts after the first pair.
        SMALL
        | rope("yarn", factor=4.0, original_max_position_embeddings=1024, mscale=2.0, mscale_all_dim=0.5),
        conversions={},
    ),
    "gpt2": decoder("gpt2", GPT2, conversions={"": Conversion(prepare=state_n_ctx)}, defaults=GPT2_SIZES),
    "gpt2-odd-sizes": decoder(
        "gpt2",
        GPT2
        | {"n_embd": 70, "n_inner": 99, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
        conversions={},
        export="refused",
    ),
    "smollm3": decoder("smollm3", SMALL | {"num_hidden_layers": 4}, defaults={}),
    "smollm3-listed": variant("smollm3", SMALL | {"no_rope_layers": [0, 1]}),
    "smollm3-sliding": variant(
        "smollm3", SLIDING | {"no_rope_layer_interval": 2, "use_sliding_window": True}, conversions={}
    ),
    "mistral": decoder("mistral", SMALL, defaults={}),
    "mistral-sliding": decoder("mistral", SLIDING, conversions={}),
    "mixtral": decoder("mixtral", SMALL | EXPERTS | {"num_local_experts": 4}, defaults={}),
    "qwen2": decoder("qwen2", SMALL | {"hidden_size": 128}, conversions=ALSO_FUSED, defaults={}),
    "qwen2-sliding": decoder("qwen2", SLIDING | QWEN_WINDOW, conversions={}, defaults=QWEN_WINDOW),
    "qwen3": decoder("qwen3", SMALL, conversions=ALSO_FUSED, defaults={}),
    "qwen3-moe": decoder(
        "qwen3_moe",
        SMALL | EXPERTS | {"num_experts": 5, "moe_intermediate_size": 64, "norm_topk_prob": True},
        defaults={},
    ),
    "qwen3-moe-mixed": decoder(
        "qwen3_moe",
        SMALL | EXPERTS | {"num_experts": 3, "moe_intermediate_size": 36, "mlp_only_layers": [0]},
        conversions={},
        export="refused",
    ),
    "gemma": gemma("gemma", SMALL, defaults={}),
    "gemma2": gemma(
        "gemma2", GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0}, defaults={}
    ),
    "gemma2-scalar": gemma(
        "gemma2",
        GEMMA | {"query_pre_attn_scalar": 24, "hidden_activation": "gelu"},
        conversions={},
        export="refused",
    ),
    "gemma3": gemma(
        "gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": LAYERED_ROPE}, defaults={}
    ),
    "granite": decoder("granite", SMALL | GRANITE, conversions=ALSO_FUSED, defaults={}),
    "olmo2": decoder("olmo2", SMALL | {"hidden_size": 128}, defaults={}),
    "phi3": decoder("phi3", PHI, defaults={}),
    "phi3-longrope": decoder(
        "phi3",
        PHI | rope("longrope", partial_rotary_factor=0.75, **LONGROPE),
        extras=lambda model, tokens: {"short": model(tokens[:, :30]).logits[0, :, ::10]},
    ),
}
