"""BERT: an encoder whose tokens all see each other, with a norm after each part. Some have a classifier."""

from octavo.model.errors import ModelError
from octavo.model.families.layers import Blocks
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    if config.text("position_embedding_type", "absolute") != "absolute" or config.flag("is_decoder", False):
        raise ModelError(
            config.source, "unsupported kind of BERT: Octavo runs encoders with absolute positions"
        )
    if (token_types := config.size("type_vocab_size", 2)) == 1:
        raise ModelError(config.source, "unsupported kind of BERT: it has one token type, as RoBERTa has")
    if "cls.output.weight" in checkpoint and "cls.weight" not in checkpoint:
        cause = "unsupported: a classifier with no pooler, which llama.cpp's converter drops"
        raise ModelError(checkpoint.source, cause)
    b = Blocks(checkpoint, eps=config.number("layer_norm_eps", 1e-12), centered=True, activation="gelu")
    segments = checkpoint.tensor("token_types.weight", token_types, b.width)
    x = b.ops.add(b.ops.add(b.embed_tokens(), b.ops.embed(segments, "segments")), b.embed_positions())
    x = b.norm(x, "token_embd_norm")
    for n in range(b.layers):
        x = b.norm(b.ops.add(x, b.attention(x, n, causal=False)), f"blk.{n}.attn_output_norm")
        x = b.norm(b.ops.add(x, b.feed_forward(x, n, gated=False)), f"blk.{n}.layer_output_norm")
    hidden = b.ops.select_rows(x)
    if head := checkpoint.tensors.get("cls.output.weight"):
        b.linear(b.ops.activation("tanh", b.linear(hidden, "cls", b.width)), "cls.output", head.rows)
    else:  # the pooler serves only a classifier, but is saved without one too
        checkpoint.optional("cls.weight", b.width, b.width)
        checkpoint.optional("cls.bias", b.width)
    return b.ops.finish(b.context_length, hidden)
