"""Gemma 4: Gemma 3's layer with plain RMSNorms, a norm on the values, and wider heads in the full layers.

E2B and E4B give each layer an input of its own, and their last layers attend over the keys and values of
earlier ones. The larger models project a full layer's keys and values with one matrix, and 26B-A4B has
experts beside each MLP.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import AttentionSizes, LayerBuilder
from octavo.model.families.layers.experts import mixture_of_experts
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer, MappedEmbed, Rope, Rows, SharedAttention
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Q8_0

_TABLE = "per_layer_token_embd.weight"
_PERIOD = 6  # where no list names the layers' types, the last of so many is a full one
_MAX_LAYERS = 4096  # each gets its settings before any tensor has shown that it exists


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    if config.optional_size("hidden_size_per_layer_input"):
        checkpoint.require(_TABLE)
    layers = Gemma4Layers(checkpoint)
    return layers.logits(layers.hidden_states(), cap=config.optional_number("final_logit_softcapping"))


class Gemma4Layers(LayerBuilder):
    """Builds Gemma 4's layers. Unless they are `causal`, they attend both ways, as EmbeddingGemma 2's do."""

    def __init__(self, checkpoint: Checkpoint, *, causal: bool = True) -> None:
        eps = checkpoint.config.number("rms_norm_eps", 1e-6)
        super().__init__(checkpoint, eps=eps, centered=False, activation="gelu_pytorch_tanh")
        self._causal = causal
        self._first_shared = _first_shared_layer(checkpoint.config)
        # By window: the sizes and the output of the latest layer that has stored keys and values.
        self._sources: dict[int | None, tuple[AttentionSizes, Buffer]] = {}
        self._ropes: dict[tuple[bool, int], Rope] = {}

    def hidden_states(self) -> Buffer:
        """Embeds the tokens and applies every layer, but not the final norm."""
        ops = self.ops
        x = self.with_images(ops.scale(self.embed_tokens(), self.width**0.5))
        per_layer_inputs = self._per_layer_inputs(x)
        for n in range(self.count):
            attended = self._self_attention(self.norm(x, f"blk.{n}.attn_norm"), n)
            x = ops.add(x, self.norm(attended, f"blk.{n}.post_attention_norm"))
            x = ops.add(x, self.norm(self._mlp_and_experts(x, n), f"blk.{n}.post_ffw_norm"))
            if own_input := next(per_layer_inputs, None):
                gate = self.linear(x, f"blk.{n}.inp_gate", own_input.width)
                gated = ops.activation(self.nonlinearity, gate, own_input)
                projected = self.linear(gated, f"blk.{n}.proj", self.width)
                x = ops.add(x, self.norm(projected, f"blk.{n}.post_norm"))
            if scalar := self.checkpoint.optional(f"blk.{n}.layer_output_scale.weight", 1):
                x = ops.scale(x, scalar.values().item())
        return x

    def _self_attention(self, x: Buffer, layer: int) -> Buffer:
        name = f"blk.{layer}.attn"
        sizes = self.attention_sizes(layer)
        window = self.window(layer, (layer + 1) % _PERIOD > 0)
        rope = self._rope(window is not None, sizes.head_size)

        def normed_and_rotated(heads: Buffer, norm: str) -> Buffer:
            return self.ops.rotary(self.norm(heads, f"{name}_{norm}", sizes.head_size), sizes.head_size, rope)

        if layer < self._first_shared:
            q, k, v = self._projections(x, layer, is_full=window is None)
            q = normed_and_rotated(q, "q_norm")
            k = normed_and_rotated(k, "k_norm")
            v = self.ops.norm(v, None, None, self.eps, size=sizes.head_size)
            whole_images = window is not None and _sees_whole_images(self.checkpoint)
            attended = self.ops.attention(
                q, k, v, sizes.head_size, 1.0, window=window, causal=self._causal, whole_images=whole_images
            )
            self._sources[window] = (sizes, attended)
        else:
            source_sizes, source = self._sources.get(window, (None, None))
            if source is None or source_sizes != sizes:
                cause = f"damaged: layer {layer} shares keys and values, but no layer like it stores any"
                raise ModelError(self.checkpoint.config.source, cause)
            q = normed_and_rotated(self.linear(x, f"{name}_q", source.width), "q_norm")
            attended = self.ops.append(SharedAttention(self.ops.like(q, "attention"), q, source.name))
        return self.linear(attended, f"{name}_output", self.width)

    def _projections(self, x: Buffer, layer: int, *, is_full: bool) -> tuple[Buffer, Buffer, Buffer]:
        """Projects `x` to queries, keys and values. In a GGUF, only a missing matrix says that k = v."""
        name = f"blk.{layer}.attn"
        has_values = f"{name}_v.weight" in self.checkpoint or f"{name}_qkv.weight" in self.checkpoint
        if not (is_full and self.checkpoint.config.flag("attention_k_eq_v", not has_values)):
            return self.qkv(x, layer)
        heads, kv_heads, head_size = self.attention_sizes(layer)
        q = self.linear(x, f"{name}_q", heads * head_size)
        k = self.linear(x, f"{name}_k", kv_heads * head_size)
        return q, k, k

    def _rope(self, is_sliding: bool, head_size: int) -> Rope:
        """Gives the same record to like layers, so that they share a table of angles."""
        key = (is_sliding, head_size)
        if key not in self._ropes:
            section = "local_rope_parameters" if is_sliding else "rope_parameters"
            self._ropes[key] = read_rope(self.checkpoint, head_size, section, stored_divisors=not is_sliding)
        return self._ropes[key]

    def _mlp_and_experts(self, x: Buffer, layer: int) -> Buffer:
        """Applies the MLP, and any experts beside it. Each has its own norm on `x`, and so has the router."""
        name = f"blk.{layer}"
        checkpoint = self.checkpoint
        size = checkpoint.config.for_layer(layer).size("intermediate_size")
        dense = self.mlp(self.norm(x, f"{name}.ffn_norm"), f"{name}.ffn", size)
        if not checkpoint.config.flag("enable_moe_block", f"{name}.ffn_gate_inp.weight" in checkpoint):
            return dense
        checkpoint.require(f"{name}.ffn_down_exps.scale")
        dense = self.norm(dense, f"{name}.post_ffw_norm_1")
        normed = self.norm(x, f"{name}.pre_ffw_norm_2")
        router_weight = checkpoint.tensor(f"{name}.ffn_gate_inp.scale", self.width)
        router_input = self.ops.scale(self.ops.norm(x, router_weight, None, self.eps), self.width**-0.5)
        routed = mixture_of_experts(
            self.ops, checkpoint, normed, layer, self.nonlinearity, router_input=router_input
        )
        return self.ops.add(dense, self.norm(routed, f"{name}.post_ffw_norm_2"))

    def _per_layer_inputs(self, embedding: Buffer) -> Iterator[Buffer]:
        """Yields each layer's own input: a projection of the embedding, mixed with a row of any table.

        The inputs of the layers that share keys and values are made only when the first of them asks. By
        then every cache is filled, so they are computed for output rows alone.
        """
        size = self.checkpoint.config.optional_size("hidden_size_per_layer_input")
        if size is None:
            return iter(())
        ops = self.ops
        weight = self.checkpoint.tensor("per_layer_model_proj.weight", self.count * size, self.width)
        looked_up = self._look_up_table(self.count * size) if _TABLE in self.checkpoint else None

        def inputs_of(layers: range) -> Iterator[Buffer]:
            columns = np.arange(layers.start * size, layers.stop * size)
            projected = ops.scale(ops.linear(embedding, weight.select(columns)), self.width**-0.5)
            inputs = self.norm(projected, "per_layer_proj_norm", size)
            for n in layers:
                own_input = ops.slice_columns(inputs, (n - layers.start) * size, size)
                if looked_up:
                    own_row = ops.scale(ops.slice_columns(looked_up, n * size, size), size**0.5)
                    own_input = ops.scale(ops.add(own_input, own_row), 2**-0.5)
                yield own_input

        groups = [range(self._first_shared), range(self._first_shared, self.count)]
        return (each for layers in groups if layers for each in inputs_of(layers))

    def _look_up_table(self, columns: int) -> Buffer:
        # llama.cpp's converter may cut the embedding to the tokenizer's size, and leaves this table whole.
        rows = max(self.checkpoint.config.size("vocab_size"), self.checkpoint.tensors[_TABLE].rows)
        table = self.checkpoint.tensor(_TABLE, rows, columns)
        padding = self.checkpoint.config.optional_size("pad_token_id") or 0
        image_token = min(padding, rows - 1) if self.checkpoint.image_stages else None
        return self.ops.append(
            MappedEmbed(self.ops.buffer(table.name, Rows.TOKENS, columns), table, image_token)
        )


def _sees_whole_images(checkpoint: Checkpoint) -> bool:
    """Says whether the sliding layers attend both ways within an image.

    No GGUF key says so. Of the published models, all do but those with per-layer inputs.
    """
    config = checkpoint.config
    if not checkpoint.image_stages:
        return False
    if "gguf_architecture" in config:
        return _TABLE not in checkpoint
    return config.values.get("use_bidirectional_attention") == "vision"


def _first_shared_layer(config: Config) -> int:
    count = config.size("num_hidden_layers")
    shared = config.optional_size("num_kv_shared_layers") or 0
    if shared >= count:
        cause = "unsupported: every layer shares keys and values, as in a drafter, which cannot run alone"
        raise ModelError(config.source, cause)
    return count - shared


def _layer_types(config: Config) -> list[str]:
    count = config.size("num_hidden_layers")
    if count > _MAX_LAYERS:
        raise ModelError(config.source, f"unsupported: {count} layers")
    usual = ["sliding_attention" if (n + 1) % _PERIOD else "full_attention" for n in range(count)]
    types = config.items("layer_types", str, usual)
    if len(types) != count:
        raise ModelError(config.source, f"damaged: {count} layers have {len(types)} layer types")
    return types


def _own_settings(config: Config, layer: int) -> dict[str, Any]:
    return dict(config.section("per_layer_config").section(str(layer)).values)


def fix_config(config: Config) -> dict[str, Any]:
    """States each layer's type and sizes. Published models give the full layers' as `global_` settings."""
    types = [*_layer_types(config)[:-1], "full_attention"]
    full_sizes = {}
    if not config.values.get("per_layer_config"):
        full_sizes["head_dim"] = config.size("global_head_dim", 512)
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            full_sizes["num_key_value_heads"] = config.size("num_global_key_value_heads")
    per_layer = {}
    for n, kind in enumerate(types):
        own = _own_settings(config, n) | (full_sizes if kind == "full_attention" else {})
        if config.flag("use_double_wide_mlp", False) and n >= _first_shared_layer(config):
            own["intermediate_size"] = 2 * config.size("intermediate_size")
        per_layer[str(n)] = own
    changes = {
        "layer_types": types,
        "per_layer_config": per_layer,
        "hidden_act": config.values.get("hidden_activation"),
    }
    if config.values.get("use_bidirectional_attention") == "vision":  # only within an image
        changes["is_causal"] = True
    return changes


def _fix_decoder_config(config: Config) -> dict[str, Any]:
    changes = fix_config(config)
    if not config.section("local_rope_parameters").values:
        changes |= {"rope_parameters": _FULL_ROPE, "local_rope_parameters": {"rope_theta": 1e4}}
    return changes


def _drop_shared_keys_and_values(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Leaves out the weights that some files have for the keys and values of layers that share them."""
    first_shared = _first_shared_layer(config)
    kept = {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"blk\.([0-9]{1,9})\.attn_(k|v|k_norm|qkv)\.weight", name)
        if match is None or int(match[1]) < first_shared:
            kept[name] = tensor
        elif match[2] == "qkv":
            layer = config.for_layer(int(match[1]))
            rows = min(tensor.rows, layer.size("num_attention_heads") * layer.size("head_dim"))
            kept[f"blk.{match[1]}.attn_q.weight"] = tensor.select(np.arange(rows))
    return kept


def _with_bos(checkpoint: Checkpoint) -> Checkpoint:
    """Starts every text with a BOS, as llama.cpp does for this family whatever its tokenizer says."""
    return replace(checkpoint, vocabulary=replace(checkpoint.vocabulary, add_bos=True))


def read_settings(config: Config, keys: Config) -> dict[str, Any]:
    """Reads the sliding layers' head size and RoPE. The usual keys are for the full layers."""
    head_size = keys.size("attention.key_length_swa")
    if (value_size := keys.size("attention.value_length_swa", head_size)) != head_size:
        cause = f"unsupported: a head has {head_size} elements in its keys and {value_size} in its values"
        raise ModelError(config.source, cause)
    per_layer = {
        str(n): _own_settings(config, n) | ({"head_dim": head_size} if kind == "sliding_attention" else {})
        for n, kind in enumerate(_layer_types(config))
    }
    local_rope = {
        "rope_theta": keys.values.get("rope.freq_base_swa"),
        "rotary_dim": keys.values.get("rope.dimension_count_swa"),
    }
    return {"per_layer_config": per_layer, "local_rope_parameters": local_rope}


def write_settings(config: Config, plan: Plan) -> dict[str, Any]:
    is_sliding = [kind == "sliding_attention" for kind in _layer_types(config)]
    head_sizes = {slides: config.for_layer(n).size("head_dim") for n, slides in enumerate(is_sliding)}
    full_size = head_sizes.get(False, config.size("head_dim"))
    sliding_size = head_sizes.get(True, config.size("head_dim"))
    local_rope = config.section("local_rope_parameters")
    return {
        "attention.key_length": full_size,
        "attention.value_length": full_size,
        "attention.key_length_swa": sliding_size,
        "attention.value_length_swa": sliding_size,
        "attention.sliding_window_pattern": is_sliding,
        "attention.shared_kv_layers": config.optional_size("num_kv_shared_layers") or 0,
        "embedding_length_per_layer_input": config.optional_size("hidden_size_per_layer_input") or 0,
        "rope.freq_base_swa": float(local_rope.number("rope_theta", 1e4)),
        "rope.dimension_count_swa": local_rope.size("rotary_dim", sliding_size),
    }


def _quantize_table(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Quantizes the per-layer table along with the embedding. A plan leaves it as its file has it."""
    table = tensors.get(_TABLE)
    is_quantized = not tensors["token_embd.weight"].type.is_float
    if table and is_quantized and table.type.is_float and table.columns % Q8_0.block_size == 0:
        return tensors | {_TABLE: table.converted(Q8_0)}
    return tensors


PER_LAYER_SETTINGS = ("head_dim", "num_key_value_heads", "intermediate_size")
GGUF_SETTINGS = {
    "num_kv_shared_layers": ("attention.shared_kv_layers", int),
    "hidden_size_per_layer_input": ("embedding_length_per_layer_input", int),
}
TENSOR_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "layer_scalar": "layer_output_scale.weight",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_DEFAULTS = {
    "vocab_size": 262144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
}


def _family(name: str, wrapper: str, defaults: dict[str, int]) -> Family:
    return Family(
        name=name,
        model_type=f"{wrapper}_text",
        build=build,
        fix_checkpoint=_with_bos,
        per_layer_settings=PER_LAYER_SETTINGS,
        huggingface=HuggingFaceSpec(
            wrappers=(wrapper,),
            spellings={"top_k_experts": "num_experts_per_tok"},
            defaults=_DEFAULTS | defaults,
            fix_config=_fix_decoder_config,
            tensor_names=TENSOR_NAMES,
            fix_tensors=_drop_shared_keys_and_values,
        ),
        gguf=GgufSpec(
            architecture="gemma4",
            settings=GGUF_SETTINGS,
            read_settings=read_settings,
            write_settings=write_settings,
            fix_tensors=_drop_shared_keys_and_values,
            write_tensors=_quantize_table,
        ),
    )


FAMILIES = [
    _family(
        "Gemma 4",
        "gemma4",
        {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256},
    ),
    _family("Gemma 4 Unified", "gemma4_unified", {"max_position_embeddings": 262144, "sliding_window": 1024}),
]
