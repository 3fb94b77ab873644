"""Gemma 1, 2 and 3: a scaled embedding and gated GELU. Gemma 2 adds norms after each part, soft caps and
layers that slide, and Gemma 3 gives those layers a RoPE of their own.
"""

from octavo.model.families.layers import Blocks
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer
from octavo.model.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    b = Blocks(checkpoint, eps=config.number("rms_norm_eps", 1e-6), centered=False, activation="gelu_new")
    third = config.text("model_type").startswith("gemma3")
    period = config.size("sliding_window_pattern", 6 if third else 2)
    far = read_rope(checkpoint, b.head_size)
    near = read_rope(checkpoint, b.head_size, "local_rope_parameters") if third else far
    scale = config.number("query_pre_attn_scalar", b.head_size) ** -0.5
    cap = None if third else config.optional_number("attn_logit_softcapping")

    def add(x: Buffer, y: Buffer, norm: str) -> Buffer:
        return b.ops.add(x, b.norm(y, norm) if config.text("model_type") != "gemma" else y)

    x = b.ops.scale(b.embed_tokens(), b.width**0.5)
    for n in range(b.layers):
        if third:
            checkpoint.require(f"blk.{n}.attn_q_norm.weight")
        window, normed = b.window(n, (n + 1) % period > 0), b.norm(x, f"blk.{n}.attn_norm")
        attended = b.attention(normed, n, rope=near if window else far, scale=scale, window=window, cap=cap)
        x = add(x, attended, f"blk.{n}.post_attention_norm")
        x = add(x, b.feed_forward(b.norm(x, f"blk.{n}.ffn_norm"), n, gated=True), f"blk.{n}.post_ffw_norm")
    return b.logits(x, cap=config.optional_number("final_logit_softcapping"))
