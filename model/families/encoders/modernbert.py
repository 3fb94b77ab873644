"""ModernBERT: an encoder with a norm before each part, RoPE and a gated MLP. Some have a classifier.

Two layers in three see only a window on each side of a token, and have a RoPE of their own.
"""

from dataclasses import replace
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder, nonlinearity, two_sided
from octavo.model.families.layers.heads import pooling_first
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer
from octavo.model.weights.checkpoint import Checkpoint, Config

_GGUF_POOLINGS = {"mean": 1, "cls": 2}


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    eps = config.number("layer_norm_eps", 1e-5)
    layers = LayerBuilder(checkpoint, eps=eps, centered=True, activation="gelu")
    period = config.size("sliding_window_pattern", 3)  # the first of each has no window
    global_rope = read_rope(checkpoint, layers.head_size)
    local_rope = read_rope(checkpoint, layers.head_size, "local_rope_parameters")
    x = layers.norm(layers.embed_tokens(), "token_embd_norm")
    for n in range(layers.count):
        window = layers.window(n, n % period > 0)
        rope = local_rope if window else global_rope
        normed = layers.norm(x, f"blk.{n}.attn_norm") if n else x
        x = layers.ops.add(x, layers.attention(normed, n, rope=rope, window=window, causal=False))
        x = layers.ops.add(x, layers.feed_forward(layers.norm(x, f"blk.{n}.ffn_norm"), n, gated=True))
    hidden = layers.norm(layers.ops.select_rows(x), "output_norm")
    if "cls.output.weight" in checkpoint:
        return _with_classifier(layers, hidden)
    # The head for pretraining starts as the classifier does, under the same names.
    checkpoint.optional("cls.weight", layers.width, layers.width)
    for name in ("cls.bias", "cls.norm.weight", "cls.norm.bias"):
        checkpoint.optional(name, layers.width)
    return layers.ops.finish(layers.context_length)


def _with_classifier(layers: LayerBuilder, hidden: Buffer) -> Plan:
    config = layers.checkpoint.config
    pooling = config.text("classifier_pooling", "cls")
    if pooling not in _GGUF_POOLINGS:
        raise ModelError(config.source, f"unsupported classifier_pooling {pooling}; Octavo has mean and cls")
    function = nonlinearity(config, "classifier_activation", "gelu")
    x = layers.ops.activation(function, layers.linear(hidden, "cls", layers.width))
    x = layers.norm(x, "cls.norm")
    layers.linear(x, "cls.output", layers.checkpoint.tensors["cls.output.weight"].rows)
    return pooling_first(layers.ops.finish(layers.context_length, hidden), pooling)


def _fix_config(config: Config) -> dict[str, Any]:
    """Reads the window, and takes each RoPE's base from its place before transformers 5."""
    rope = config.section("rope_parameters")
    local_rope = config.section("rope_scaling").updated(config.section("local_rope_parameters").values)
    global_theta = rope.number("rope_theta", config.number("global_rope_theta", 160000.0))
    local_theta = local_rope.number("rope_theta", config.number("local_rope_theta", 10000.0))
    return {
        "hidden_act": config.values.get("hidden_activation"),
        "layer_norm_eps": config.values.get("norm_eps"),
        "sliding_window": two_sided.from_width(config.size("local_attention", 128)),
        "rope_parameters": rope.updated({"rope_theta": global_theta}).values,
        "local_rope_parameters": local_rope.updated({"rope_theta": local_theta}).values,
    }


def _read_gguf_settings(config: Config, keys: Config) -> dict[str, Any]:
    poolings = {number: name for name, number in _GGUF_POOLINGS.items()}
    pooling = keys.size("classifier.pooling_type", _GGUF_POOLINGS["mean"])  # as llama.cpp assumes
    return {
        **two_sided.read_gguf_settings(config, keys),
        # The converter takes norm_eps for an RMSNorm's, and only some configurations also state the other.
        "layer_norm_eps": config.values.get("rms_norm_eps") or config.values.get("layer_norm_eps"),
        "hidden_act": keys.values.get("hidden_activation"),
        "classifier_activation": keys.values.get("classifier.activation"),
        "classifier_pooling": poolings.get(pooling, str(pooling)),
    }


def _write_gguf_settings(config: Config, plan: Plan) -> dict[str, Any]:
    return {
        **two_sided.write_gguf_settings(config),
        "hidden_activation": config.text("hidden_act", "gelu"),
        "classifier.activation": config.text("classifier_activation", "gelu"),
        "classifier.pooling_type": _GGUF_POOLINGS.get(config.text("classifier_pooling", "cls")),
        "rope.scaling.type": config.section("rope_parameters").text("rope_type").replace("default", "none"),
    }


FAMILIES = [
    Family(
        name="ModernBERT",
        model_type="modernbert",
        build=build,
        huggingface=HuggingFaceSpec(
            classifies=True,
            spellings={"global_attn_every_n_layers": "sliding_window_pattern"},
            fix_config=_fix_config,
            ignored_tensors=(r"^decoder\.",),  # the end of the head for pretraining
            tensor_names={
                "embeddings.tok_embeddings": "token_embd",
                "embeddings.norm": "token_embd_norm",
                "attn_norm": "attn_norm",
                "attn.Wqkv": "attn_qkv",
                "attn.Wo": "attn_output",
                "mlp_norm": "ffn_norm",
                "mlp.Wi": "ffn_up",
                "mlp.Wo": "ffn_down",
                "final_norm": "output_norm",
                "head.dense": "cls",
                "head.norm": "cls.norm",
                "classifier": "cls.output",
            },
        ),
        gguf=GgufSpec(
            architecture="modern-bert",
            read_settings=_read_gguf_settings,
            write_settings=_write_gguf_settings,
            unwritable_tensors=(r"(?<!^cls\.output)\.bias$",),
            # The converter asks for two separators between a pair's texts, but the model knows one.
            fix_pieces=lambda table: replace(table, pair_separator=None),
        ),
    )
]
