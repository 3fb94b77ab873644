"""The parts that families share. What a part includes, such as a bias, follows from which tensors exist."""

from typing import Any

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.plan import Plan
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Buffer, Nonlinearity, Rope
from octavo.model.weights.checkpoint import Checkpoint

_NONLINEARITIES: dict[str, Nonlinearity] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_LARGEST_HEAD = 512  # attention keeps a few heads' worth of numbers on a thread's stack
_MOST_EXPERTS = 4096  # so does their router


class Blocks:
    def __init__(self, checkpoint: Checkpoint, *, eps: float, centered: bool, activation: str) -> None:
        """`centered` chooses LayerNorm over RMSNorm. `activation` is used if the configuration names none."""
        config = checkpoint.config
        self.ops, self._checkpoint = PlanBuilder(), checkpoint
        self._eps, self._centered = eps, centered
        self.layers, self.width = config.size("num_hidden_layers"), config.size("hidden_size")
        self.context_length = config.size("max_position_embeddings")
        self._heads = config.size("num_attention_heads")
        self._kv_heads = config.size("num_key_value_heads", self._heads)
        self.head_size = config.size("head_dim", self.width // self._heads)
        self._hidden = config.size("intermediate_size", 4 * self.width)
        if self._heads % self._kv_heads:
            raise ModelError(
                config.source, f"damaged: {self._heads} heads cannot share {self._kv_heads} KV heads"
            )
        if not 0 < self.head_size <= _LARGEST_HEAD:
            raise ModelError(config.source, f"unsupported head size {self.head_size}")
        activation = config.text("hidden_act", activation)
        if activation not in _NONLINEARITIES:
            raise ModelError(config.source, f"unsupported activation {activation}")
        self._function = _NONLINEARITIES[activation]
        self._embedding = checkpoint.tensor("token_embd.weight", config.size("vocab_size"), self.width)

    def embed_tokens(self) -> Buffer:
        return self.ops.embed(self._embedding)

    def embed_positions(self) -> Buffer:
        table = self._checkpoint.tensor("position_embd.weight", self.context_length, self.width)
        return self.ops.embed(table, "positions")

    def norm(self, x: Buffer, name: str, width: int | None = None) -> Buffer:
        weight = self._checkpoint.tensor(f"{name}.weight", width or x.width)
        bias = self._checkpoint.optional(f"{name}.bias", width or x.width)
        return self.ops.norm(x, weight, bias, self._eps, centered=self._centered)

    def linear(self, x: Buffer, name: str, outputs: int) -> Buffer:
        weight = self._checkpoint.tensor(f"{name}.weight", outputs, x.width)
        return self.ops.linear(x, weight, self._checkpoint.optional(f"{name}.bias", outputs))

    def fused_linears(self, x: Buffer, name: str, widths: list[int]) -> list[Buffer]:
        """Several projections that are stored as one, each below the last."""
        weight = self._checkpoint.tensor(f"{name}.weight", sum(widths), x.width)
        bias = self._checkpoint.optional(f"{name}.bias", sum(widths))
        parts = np.split(np.arange(sum(widths)), np.cumsum(widths[:-1]))
        return [
            self.ops.linear(x, weight.select(rows), bias.select(rows) if bias else None) for rows in parts
        ]

    def window(self, layer: int, slides: bool) -> int | None:
        """`slides` is the family's rule, which counts unless the configuration lists each layer's type."""
        config = self._checkpoint.config
        types = config.items("layer_types", str, [])
        if others := set(types) - {"attention", "full_attention", "sliding_attention"}:
            raise ModelError(config.source, f"unsupported layer type {min(others)}")
        slides = types[layer] == "sliding_attention" if layer < len(types) else slides
        return config.optional_size("sliding_window") if slides else None

    def attention(
        self, x: Buffer, layer: int, *, rope: Rope | None = None, scale: float | None = None, **options: Any
    ) -> Buffer:
        """The options are those of the op."""
        name, size = f"blk.{layer}.attn", self.head_size
        widths = [self._heads * size, self._kv_heads * size, self._kv_heads * size]
        if f"{name}_qkv.weight" in self._checkpoint:
            q, k, v = self.fused_linears(x, f"{name}_qkv", widths)
        else:
            q, k, v = (self.linear(x, f"{name}_{part}", n) for part, n in zip("qkv", widths, strict=True))
        if f"{name}_q_norm.weight" in self._checkpoint:
            q, k = self.norm(q, f"{name}_q_norm", size), self.norm(k, f"{name}_k_norm", size)
        if rope:
            q, k = self.ops.rotary(q, size, rope), self.ops.rotary(k, size, rope)
        attended = self.ops.attention(q, k, v, size, scale or size**-0.5, **options)
        return self.linear(attended, f"{name}_output", self.width)

    def feed_forward(self, x: Buffer, layer: int, *, gated: bool) -> Buffer:
        name = f"blk.{layer}.ffn"
        if f"{name}_gate_inp.weight" in self._checkpoint:
            return self._experts(x, name)
        if gated and f"{name}_gate.weight" not in self._checkpoint:
            inputs = self.fused_linears(x, f"{name}_up", [self._hidden] * 2)
        else:
            inputs = [self.linear(x, f"{name}_{part}", self._hidden) for part in (["gate"] * gated + ["up"])]
        return self.linear(self.ops.activation(self._function, *inputs), f"{name}_down", self.width)

    def logits(
        self, x: Buffer, *, sensitive: bool = False, factor: float = 1, cap: float | None = None
    ) -> Plan:
        """Ends the plan. With no output head, a tied model uses its embedding, and any other only embeds."""
        head = self._checkpoint.optional("output.weight", *self._embedding.shape) or self._embedding
        hidden = self.norm(self.ops.select_rows(x), "output_norm")
        if head is self._embedding and not self._checkpoint.config.flag("tie_word_embeddings", True):
            return self.ops.finish(self.context_length)
        logits = self.ops.scale(self.ops.linear(hidden, head, sensitive=sensitive), factor / (cap or 1))
        if cap:
            self.ops.scale(self.ops.activation("tanh", logits), cap)
        return self.ops.finish(self.context_length, hidden)

    def _experts(self, x: Buffer, name: str) -> Buffer:
        checkpoint, config = self._checkpoint, self._checkpoint.config
        count, used = config.size("num_experts"), config.size("num_experts_per_tok")
        if not used <= count <= _MOST_EXPERTS:
            raise ModelError(config.source, f"unsupported: {used} of {count} experts for each token")
        shape = config.size("moe_intermediate_size", self._hidden), self.width
        weights = [
            tuple(checkpoint.tensor(f"{name}_{part}.{expert}.weight", *sizes) for expert in range(count))
            for part, sizes in (("gate", shape), ("up", shape), ("down", shape[::-1]))
        ]
        if any(tensor.type != each[0].type for each in weights for tensor in each):
            raise ModelError(checkpoint.source, f"unsupported: the experts of {name} differ in weight type")
        # A small error in the scores can choose another expert.
        scores = self.ops.linear(
            x, checkpoint.tensor(f"{name}_gate_inp.weight", count, self.width), sensitive=True
        )
        return self.ops.experts(
            x, scores, weights, self._function, used, normalized=config.flag("norm_topk_prob", True)
        )
