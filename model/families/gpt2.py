"""GPT-2: LayerNorm, learned positions, biases and GELU."""

from octavo.model.families.layers import Blocks
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    b = Blocks(checkpoint, eps=config.number("layer_norm_eps", 1e-5), centered=True, activation="gelu_new")
    x = b.ops.add(b.embed_tokens(), b.embed_positions())
    for n in range(b.layers):
        scale = b.head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            scale /= n + 1
        x = b.ops.add(x, b.attention(b.norm(x, f"blk.{n}.attn_norm"), n, scale=scale))
        x = b.ops.add(x, b.feed_forward(b.norm(x, f"blk.{n}.ffn_norm"), n, gated=False))
    # A few of the head's inputs are hundreds of times the rest, and rounding to int8 would drown the rest.
    return b.logits(x, sensitive=True)
