"""GGUF's keys for the checkpoint's settings, which the reader and the writer share."""

# Each with its type. In a file, these keys and RoPE's follow the architecture's name.
SETTINGS: dict[str, tuple[str, type]] = {
    "max_position_embeddings": ("context_length", int),
    "hidden_size": ("embedding_length", int),
    "num_hidden_layers": ("block_count", int),
    "intermediate_size": ("feed_forward_length", int),
    "num_attention_heads": ("attention.head_count", int),
    "num_key_value_heads": ("attention.head_count_kv", int),
    "head_dim": ("attention.key_length", int),
    "rms_norm_eps": ("attention.layer_norm_rms_epsilon", float),
    "layer_norm_eps": ("attention.layer_norm_epsilon", float),
    "sliding_window": ("attention.sliding_window", int),
    "attn_logit_softcapping": ("attn_logit_softcapping", float),
    "final_logit_softcapping": ("final_logit_softcapping", float),
    "num_experts": ("expert_count", int),
    "num_experts_per_tok": ("expert_used_count", int),
    "moe_intermediate_size": ("expert_feed_forward_length", int),
    "routed_scaling_factor": ("expert_weights_scale", float),
    "n_group": ("expert_group_count", int),
    "topk_group": ("expert_group_used_count", int),
    "embedding_multiplier": ("embedding_scale", float),
    "attention_multiplier": ("attention.scale", float),
    "residual_multiplier": ("residual_scale", float),
    "logits_scaling": ("logit_scale", float),
}
ROPE: dict[str, tuple[str, type]] = {
    "rope_theta": ("rope.freq_base", float),
    "rotary_dim": ("rope.dimension_count", int),
    "factor": ("rope.scaling.factor", float),
    "original_max_position_embeddings": ("rope.scaling.original_context_length", int),
    "beta_fast": ("rope.scaling.yarn_beta_fast", float),
    "beta_slow": ("rope.scaling.yarn_beta_slow", float),
    "truncate": ("rope.scaling.yarn_truncate", bool),
    "magnitude_factor": ("rope.scaling.attn_factor", float),
}
# llama.cpp's converter fills it from either of two settings that mean different things, and nothing reads it.
YARN_ATTN_FACTOR = "rope.scaling.yarn_attn_factor"
POOLINGS = {1: "mean", 2: "cls", 3: "last"}
RANK_POOLING = 4  # by which llama.cpp knows a decoder that scores pairs

SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
SUPPRESS_TOKENS = "tokenizer.ggml.suppress_tokens"
