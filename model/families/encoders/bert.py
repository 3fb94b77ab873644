"""BERT: an encoder whose tokens all see each other, with a norm after each part. Some have a classifier.

RoBERTa and DistilBERT have the same layers, and llama.cpp stores all three as one architecture.
"""

from typing import Any

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder
from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer, Nonlinearity, Rope
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

# The embeddings and the layers. Each family names its own head.
TENSOR_NAMES = {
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
}


def build(
    checkpoint: Checkpoint,
    *,
    has_token_types: bool = True,
    pooler_activation: Nonlinearity = "tanh",
    rope: Rope | None = None,
    position_bias: Tensor | None = None,
    gated: bool = False,
) -> Plan:
    """Builds the plan. A `rope` takes the place of the table of positions, and `gated` is for the MLP."""
    _check_supported(checkpoint)
    config = checkpoint.config
    eps = config.number("layer_norm_eps", 1e-12)
    layers = LayerBuilder(checkpoint, eps=eps, centered=True, activation="gelu")
    x = layers.embed_tokens()
    if has_token_types:
        x = layers.ops.add(x, _embed_token_types(checkpoint, layers))
    if rope is None:
        x = layers.ops.add(x, layers.embed_positions())
    x = layers.norm(x, "token_embd_norm")
    for n in range(layers.count):
        x = layers.ops.add(x, layers.attention(x, n, rope=rope, causal=False, position_bias=position_bias))
        x = layers.norm(x, f"blk.{n}.attn_output_norm")
        x = layers.ops.add(x, layers.feed_forward(x, n, gated=gated))
        x = layers.norm(x, f"blk.{n}.layer_output_norm")
    hidden = layers.ops.select_rows(x)
    if classifier := checkpoint.tensors.get("cls.output.weight"):
        pooled = layers.ops.activation(pooler_activation, layers.linear(hidden, "cls", layers.width))
        layers.linear(pooled, "cls.output", classifier.rows)
    else:  # the pooler serves only a classifier, but is saved without one too
        checkpoint.optional("cls.weight", layers.width, layers.width)
        checkpoint.optional("cls.bias", layers.width)
    return layers.ops.finish(layers.context_length, hidden)


def _embed_token_types(checkpoint: Checkpoint, layers: LayerBuilder) -> Buffer:
    """Looks up which text of a pair each token is in. A model with one token type gives it to both."""
    count = checkpoint.config.size("type_vocab_size", 2)
    table = checkpoint.tensor("token_types.weight", count, layers.width)
    if count == 1:
        table = table.select(np.zeros(2, np.intp))
    return layers.ops.embed(table, "segments")


def _check_supported(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    if config.text("position_embedding_type", "absolute") != "absolute" or config.flag("is_decoder", False):
        cause = "unsupported kind of BERT: Octavo runs encoders with absolute positions"
        raise ModelError(config.source, cause)
    if "cls.output.weight" in checkpoint and "cls.weight" not in checkpoint:
        cause = "unsupported: a classifier with no pooler, which llama.cpp's converter drops"
        raise ModelError(checkpoint.source, cause)


def _read_gguf_settings(config: Config, keys: Config) -> dict[str, Any]:
    """Tells a DistilBERT by its lack of token types, since no key says that its classifier has a ReLU."""
    return {} if "type_vocab_size" in config else {"model_type": "distilbert"}


GGUF = GgufSpec(architecture="bert", read_settings=_read_gguf_settings)

FAMILIES = [
    Family(
        name="BERT",
        model_type="bert",
        build=build,
        huggingface=HuggingFaceSpec(
            classifies=True,
            ignored_tensors=(r"^cls\.(predictions|seq_relationship)\.",),  # the heads for pretraining
            prefixes=("bert",),
            tensor_names=TENSOR_NAMES | {"pooler.dense": "cls", "classifier": "cls.output"},
        ),
        gguf=GGUF,
    )
]
