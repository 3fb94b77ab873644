"""Llama: RMSNorm, RoPE, grouped queries and SwiGLU."""

from octavo.model.architectures.blocks import Blocks
from octavo.model.architectures.rope import read_rope
from octavo.model.checkpoint import Checkpoint
from octavo.model.plan import Plan


def build(checkpoint: Checkpoint) -> Plan:
    b = Blocks(
        checkpoint, eps=checkpoint.config.number("rms_norm_eps", 1e-6), centered=False, activation="silu"
    )
    rope = read_rope(checkpoint, b.head_size)
    x = b.embed_tokens()
    for n in range(b.layers):
        x = b.ops.add(x, b.attention(b.norm(x, f"blk.{n}.attn_norm"), n, rope=rope))
        x = b.ops.add(x, b.feed_forward(b.norm(x, f"blk.{n}.ffn_norm"), n, gated=True))
    return b.logits(x)
