"""BERT: an encoder whose tokens all see each other, with a norm after each part. Some have a classifier."""

from octavo.model.errors import ModelError
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Plan:
    _check_supported(checkpoint)
    config = checkpoint.config
    eps = config.number("layer_norm_eps", 1e-12)
    layers = LayerBuilder(checkpoint, eps=eps, centered=True, activation="gelu")
    token_types = checkpoint.tensor("token_types.weight", config.size("type_vocab_size", 2), layers.width)
    x = layers.ops.add(layers.embed_tokens(), layers.ops.embed(token_types, "segments"))
    x = layers.ops.add(x, layers.embed_positions())
    x = layers.norm(x, "token_embd_norm")
    for n in range(layers.count):
        x = layers.ops.add(x, layers.attention(x, n, causal=False))
        x = layers.norm(x, f"blk.{n}.attn_output_norm")
        x = layers.ops.add(x, layers.feed_forward(x, n, gated=False))
        x = layers.norm(x, f"blk.{n}.layer_output_norm")
    hidden = layers.ops.select_rows(x)
    if classifier := checkpoint.tensors.get("cls.output.weight"):
        pooled = layers.ops.activation("tanh", layers.linear(hidden, "cls", layers.width))
        layers.linear(pooled, "cls.output", classifier.rows)
    else:  # the pooler serves only a classifier, but is saved without one too
        checkpoint.optional("cls.weight", layers.width, layers.width)
        checkpoint.optional("cls.bias", layers.width)
    return layers.ops.finish(layers.context_length, hidden)


def _check_supported(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    if config.text("position_embedding_type", "absolute") != "absolute" or config.flag("is_decoder", False):
        cause = "unsupported kind of BERT: Octavo runs encoders with absolute positions"
        raise ModelError(config.source, cause)
    if config.size("type_vocab_size", 2) == 1:
        raise ModelError(config.source, "unsupported kind of BERT: it has one token type, as RoBERTa has")
    if "cls.output.weight" in checkpoint and "cls.weight" not in checkpoint:
        cause = "unsupported: a classifier with no pooler, which llama.cpp's converter drops"
        raise ModelError(checkpoint.source, cause)


FAMILIES = [
    Family(
        name="BERT",
        model_type="bert",
        build=build,
        huggingface=HuggingFaceSpec(
            classifies=True,
            ignored_tensors=(r"^cls\.(predictions|seq_relationship)\.",),  # the heads for pretraining
            prefixes=("bert",),
            tensor_names={
                "embeddings.word_embeddings": "token_embd",
                "embeddings.position_embeddings": "position_embd",
                "embeddings.token_type_embeddings": "token_types",
                "embeddings.LayerNorm": "token_embd_norm",
                "attention.self.query": "attn_q",
                "attention.self.key": "attn_k",
                "attention.self.value": "attn_v",
                "attention.output.dense": "attn_output",
                "attention.output.LayerNorm": "attn_output_norm",
                "intermediate.dense": "ffn_up",
                "output.dense": "ffn_down",
                "output.LayerNorm": "layer_output_norm",
                "pooler.dense": "cls",
                "classifier": "cls.output",
            },
        ),
        gguf=GgufSpec(architecture="bert"),
    )
]
