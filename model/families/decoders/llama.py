"""Llama: RMSNorm, RoPE, grouped-query attention and SwiGLU.

Its builder also serves the families that differ only in which tensors they have: Mistral, Mixtral (experts),
Qwen2 (biases), Qwen3 (a norm on each head) and Phi-3 (fused matrices).
"""

from collections.abc import Callable
from functools import partial

from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Buffer
from octavo.model.weights.checkpoint import Checkpoint


def build(
    checkpoint: Checkpoint,
    is_sliding: Callable[[int], bool] = lambda layer: True,
    has_rope: Callable[[int], bool] = lambda layer: True,
    adjust_queries: Callable[[PlanBuilder, Buffer], Buffer] = lambda ops, q: q,
    mrope_section: list[int] | None = None,
) -> Plan:
    """Builds the plan. Two functions say which layers have the sliding window, if any, and which RoPE.

    `adjust_queries` appends any ops that the queries go through after RoPE.
    """
    eps = checkpoint.config.number("rms_norm_eps", 1e-6)
    layers = LayerBuilder(checkpoint, eps=eps, centered=False, activation="silu")
    rope = read_rope(checkpoint, layers.head_size, mrope_section=mrope_section)
    x = layers.with_images(layers.embed_tokens())
    for n in range(layers.count):
        normed = layers.norm(x, f"blk.{n}.attn_norm")
        attended = layers.attention(
            normed,
            n,
            rope=rope if has_rope(n) else None,
            adjust_queries=partial(adjust_queries, layers.ops),
            window=layers.window(n, is_sliding(n)),
        )
        x = layers.ops.add(x, attended)
        normed = layers.norm(x, f"blk.{n}.ffn_norm")
        x = layers.ops.add(x, layers.feed_forward(normed, n, gated=True))
        x = layers.with_images(x, stage=n + 1)
    return layers.logits(x)


GGUF = GgufSpec(architecture="llama", interleaves_rope=True)

FAMILIES = [
    Family(
        name="Llama",
        model_type="llama",
        build=build,
        int8_attention=True,
        huggingface=HuggingFaceSpec(
            wrappers=("idefics3", "smolvlm"),
            defaults={"num_attention_heads": 32},  # a wrapper saves only what differs from the defaults
            # One that was made from a Mistral may state a window, which transformers ignores.
            fix_config=lambda config: {"sliding_window": None},
            prefixes=("text_model",),
        ),
        gguf=GGUF,
    )
]
