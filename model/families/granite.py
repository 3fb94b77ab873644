"""Granite: Llama with a multiplier on the embedding, the scores, each residual and the logits."""

from octavo.model.families.layers import Blocks
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    b = Blocks(checkpoint, eps=config.number("rms_norm_eps", 1e-6), centered=False, activation="silu")
    rope, scale = read_rope(checkpoint, b.head_size), config.number("attention_multiplier", 1.0)
    residual = config.number("residual_multiplier", 1.0)
    x = b.ops.scale(b.embed_tokens(), config.number("embedding_multiplier", 1.0))
    for n in range(b.layers):
        attended = b.attention(b.norm(x, f"blk.{n}.attn_norm"), n, rope=rope, scale=scale)
        x = b.ops.add(x, b.ops.scale(attended, residual))
        x = b.ops.add(x, b.ops.scale(b.feed_forward(b.norm(x, f"blk.{n}.ffn_norm"), n, gated=True), residual))
    return b.logits(x, factor=1 / config.number("logits_scaling", 1.0))
