"""The layers that families share. What a layer includes, such as a bias, follows from which tensors exist."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families.layers.experts import mixture_of_experts
from octavo.model.plan import Plan
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Buffer, Nonlinearity, Rope
from octavo.model.plan.ops.vision import ImageRows
from octavo.model.weights.checkpoint import Checkpoint, Config

_NONLINEARITIES: dict[str, Nonlinearity] = {
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MAX_HEAD_SIZE = 512  # attention keeps a few heads' worth of numbers on a thread's stack


class AttentionSizes(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int


def head_size_of(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def nonlinearity(config: Config, key: str, default: str) -> Nonlinearity:
    """Reads a setting that names an activation as transformers does."""
    name = config.text(key, default)
    if name not in _NONLINEARITIES:
        raise ModelError(config.source, f"unsupported activation {name}")
    return _NONLINEARITIES[name]


class LayerBuilder:
    """Appends whole layers to a plan, and finds their weights in the checkpoint by name.

    `centered` chooses LayerNorm over RMSNorm. `activation` is used if the configuration names none.
    """

    def __init__(self, checkpoint: Checkpoint, *, eps: float, centered: bool, activation: str) -> None:
        config = checkpoint.config
        self.ops = PlanBuilder()
        self.count = config.size("num_hidden_layers")
        self.width = config.size("hidden_size")
        self.context_length = config.size("max_position_embeddings")
        self.head_size = attention_sizes(config).head_size
        self.checkpoint = checkpoint
        self.eps = eps
        self._centered = centered
        self.nonlinearity = nonlinearity(config, "hidden_act", activation)
        self._embedding = checkpoint.tensor("token_embd.weight", config.size("vocab_size"), self.width)

    def embed_tokens(self) -> Buffer:
        return self.ops.embed(self._embedding)

    def with_images(self, x: Buffer, stage: int = 0) -> Buffer:
        """Puts in the rows of images, if the model takes any at this stage: after so many layers."""
        stages = self.checkpoint.image_stages
        return (
            self.ops.append(ImageRows(self.ops.like(x, "images"), x, stage, stages)) if stage < stages else x
        )

    def embed_positions(self) -> Buffer:
        table = self.checkpoint.tensor("position_embd.weight", self.context_length, self.width)
        return self.ops.embed(table, "positions")

    def norm(self, x: Buffer, name: str, width: int | None = None) -> Buffer:
        """Normalizes each row of `x`, or each run of `width` within it."""
        weight = self.checkpoint.tensor(f"{name}.weight", width or x.width)
        bias = self.checkpoint.optional(f"{name}.bias", width or x.width)
        return self.ops.norm(x, weight, bias, self.eps, centered=self._centered)

    def linear(self, x: Buffer, name: str, outputs: int) -> Buffer:
        weight = self.checkpoint.tensor(f"{name}.weight", outputs, x.width)
        return self.ops.linear(x, weight, self.checkpoint.optional(f"{name}.bias", outputs))

    def fused_linears(self, x: Buffer, name: str, widths: list[int]) -> list[Buffer]:
        """Applies several projections that are stored as one matrix, each below the last."""
        weight = self.checkpoint.tensor(f"{name}.weight", sum(widths), x.width)
        bias = self.checkpoint.optional(f"{name}.bias", sum(widths))
        parts = np.split(np.arange(sum(widths)), np.cumsum(widths[:-1]))
        return [
            self.ops.linear(x, weight.select(rows), bias.select(rows) if bias else None) for rows in parts
        ]

    def window(self, layer: int, is_sliding: bool, other_types: Collection[str] = ()) -> int | None:
        """Gives a layer's sliding window. `is_sliding` is the family's rule, and `layer_types` wins.

        `other_types` are the family's layers that are not attention.
        """
        config = self.checkpoint.config.for_layer(layer)
        types = config.items("layer_types", str, [])
        if others := set(types) - {"attention", "full_attention", "sliding_attention", *other_types}:
            raise ModelError(config.source, f"unsupported layer type {min(others)}")
        if layer < len(types):
            is_sliding = types[layer] == "sliding_attention"
        return config.optional_size("sliding_window") if is_sliding else None

    def attention_sizes(self, layer: int) -> AttentionSizes:
        return attention_sizes(self.checkpoint.config.for_layer(layer))

    def qkv(self, x: Buffer, layer: int) -> tuple[Buffer, Buffer, Buffer]:
        """Projects `x` to a layer's queries, keys and values."""
        name = f"blk.{layer}.attn"
        heads, kv_heads, head_size = self.attention_sizes(layer)
        widths = [heads * head_size, kv_heads * head_size, kv_heads * head_size]
        if f"{name}_qkv.weight" in self.checkpoint:
            q, k, v = self.fused_linears(x, f"{name}_qkv", widths)
        else:
            q, k, v = (self.linear(x, f"{name}_{part}", n) for part, n in zip("qkv", widths, strict=True))
        return q, k, v

    def attention(
        self,
        x: Buffer,
        layer: int,
        *,
        rope: Rope | None = None,
        scale: float | None = None,
        norm_across_heads: bool = False,
        qkv: tuple[Buffer, Buffer, Buffer] | None = None,
        adjust_queries: Callable[[Buffer], Buffer] | None = None,
        gate: Callable[[Buffer], Buffer] | None = None,
        **options: Any,
    ) -> Buffer:
        """Applies self-attention, from the projections in to the one out. `options` go to the op.

        Q and K are normalized head by head if the layer has such norms. With `norm_across_heads` it must
        have them, and each covers all the heads at once.

        A family may give its own projections as `qkv`. `adjust_queries` is applied after RoPE, and `gate`
        to the heads' outputs.
        """
        name = f"blk.{layer}.attn"
        heads, _, head_size = self.attention_sizes(layer)
        q, k, v = qkv or self.qkv(x, layer)
        if norm_across_heads or f"{name}_q_norm.weight" in self.checkpoint:
            norm_width = None if norm_across_heads else head_size
            q = self.norm(q, f"{name}_q_norm", norm_width)
            k = self.norm(k, f"{name}_k_norm", norm_width)
        if rope:
            q = self.ops.rotary(q, head_size, rope)
            k = self.ops.rotary(k, head_size, rope)
        if adjust_queries:
            q = adjust_queries(q)
        sinks = self.checkpoint.optional(f"{name}_sinks.weight", heads)
        attended = self.ops.attention(q, k, v, head_size, scale or head_size**-0.5, sinks=sinks, **options)
        return self.linear(gate(attended) if gate else attended, f"{name}_output", self.width)

    def feed_forward(self, x: Buffer, layer: int, *, gated: bool) -> Buffer:
        """Applies a layer's MLP, or its mixture of experts if it has a router."""
        name = f"blk.{layer}.ffn"
        config = self.checkpoint.config.for_layer(layer)
        intermediate_size = config.size("intermediate_size", 4 * self.width)
        if f"{name}_gate_inp.weight" in self.checkpoint:
            return mixture_of_experts(self.ops, self.checkpoint, x, layer, self.nonlinearity)
        return self.mlp(x, name, intermediate_size, gated=gated)

    def mlp(self, x: Buffer, name: str, size: int, *, gated: bool = True, suffix: str = "") -> Buffer:
        """Applies the MLP whose last matrix is `{name}_down{suffix}`. `size` is its intermediate size."""
        if gated and f"{name}_gate{suffix}.weight" not in self.checkpoint:
            inputs = self.fused_linears(x, f"{name}_up{suffix}", [size, size])
        else:
            parts = ["gate", "up"] if gated else ["up"]
            inputs = [self.linear(x, f"{name}_{part}{suffix}", size) for part in parts]
        activated = self.ops.activation(self.nonlinearity, *inputs)
        return self.linear(activated, f"{name}_down{suffix}", self.width)

    def logits(
        self,
        x: Buffer,
        *,
        sensitive: bool = False,
        factor: float = 1,
        cap: float | None = None,
        norm: str = "output_norm",
    ) -> Plan:
        """Ends the plan with the final norm and the output head.

        With no head, a tied model uses its embedding, and any other only embeds.
        """
        head = self.checkpoint.optional("output.weight", *self._embedding.shape) or self._embedding
        hidden = self.norm(self.ops.select_rows(x), norm)
        if head is self._embedding and not self.checkpoint.config.flag("tie_word_embeddings", True):
            return self.ops.finish(self.context_length)
        logits = self.ops.scale(self.ops.linear(hidden, head, sensitive=sensitive), factor / (cap or 1))
        if cap:
            self.ops.scale(self.ops.activation("tanh", logits), cap)
        return self.ops.finish(self.context_length, hidden)


def attention_sizes(config: Config) -> AttentionSizes:
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_size = head_size_of(config)
    if heads % kv_heads:
        raise ModelError(config.source, f"damaged: {heads} heads cannot share {kv_heads} KV heads")
    if not 0 < head_size <= _MAX_HEAD_SIZE:
        raise ModelError(config.source, f"unsupported head size {head_size}")
    return AttentionSizes(heads, kv_heads, head_size)
