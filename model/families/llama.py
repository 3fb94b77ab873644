"""Llama: RMSNorm, RoPE, grouped queries and SwiGLU. Also the families that differ from it only in tensors.

Those are Mistral, Mixtral (experts), Qwen2 (biases), Qwen3 (a norm on each head) and Phi-3 (fused matrices).
"""

from collections.abc import Callable

from octavo.model.families.layers import Blocks
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint


def build(
    checkpoint: Checkpoint,
    slides: Callable[[int], bool] = lambda layer: True,
    rotates: Callable[[int], bool] = lambda layer: True,
) -> Plan:
    """The functions say which layers have the sliding window, if there is one, and which have RoPE."""
    eps = checkpoint.config.number("rms_norm_eps", 1e-6)
    b = Blocks(checkpoint, eps=eps, centered=False, activation="silu")
    rope = read_rope(checkpoint, b.head_size)
    x = b.embed_tokens()
    for n in range(b.layers):
        normed = b.norm(x, f"blk.{n}.attn_norm")
        x = b.ops.add(
            x, b.attention(normed, n, rope=rope if rotates(n) else None, window=b.window(n, slides(n)))
        )
        x = b.ops.add(x, b.feed_forward(b.norm(x, f"blk.{n}.ffn_norm"), n, gated=True))
    return b.logits(x)
