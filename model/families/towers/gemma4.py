"""Gemma 4's tower: the whole image, scaled to a budget of tokens, through layers like the decoder's.

The unified model (12B) has no layers. It embeds each token's pixels directly.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from octavo.model.errors import ModelError
from octavo.model.families.layers import attention_sizes, nonlinearity
from octavo.model.families.towers.family import TowerFamily
from octavo.model.families.towers.layers import (
    TowerLayers,
    grid_rope,
    padded_inputs,
    padded_outputs,
    pixel_format,
)
from octavo.model.plan import Plan
from octavo.model.plan.images import COLUMN, ROW
from octavo.model.plan.ops import Buffer
from octavo.model.plan.ops.vision import Clamp, Standardize
from octavo.model.vision import ImageLayout, PixelFormat, Vision
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Floats

_TOKEN = "<|image|>"
_START = "<|image>"
_END = "<image|>"
_BUDGETS = (70, 140, 280, 560, 1120)  # the numbers of tokens that the model was trained with
_KERNEL = "v.patch_embd.weight"
_TABLE = "v.position_embd.weight"


def build(checkpoint: Checkpoint, max_tokens: int | None) -> Vision:
    pixels = pixel_format(checkpoint.config, Image.Resampling.BICUBIC)
    # The tower itself takes its pixels from [0, 1] to [-1, 1].
    mean = tuple(mean + std / 2 for mean, std in zip(pixels.mean, pixels.std, strict=True))
    pixels = pixels._replace(mean=mean, std=tuple(std / 2 for std in pixels.std))
    budget = _budget(max_tokens or checkpoint.config.size("max_soft_tokens"))
    layers = _Layers(checkpoint)
    ops = layers.ops
    x = layers.embed_patches(layers.patches(layers.patch_size), layers.patch_kernel())
    x = layers.add_positions(x, _position_table(layers, budget * pixels.merge), by_axis=True)
    for layer in range(checkpoint.config.size("num_hidden_layers")):
        x = layers.sandwich_block(x, f"v.blk.{layer}")
    x = ops.scale(layers.merge(x, mean=True), layers.width**0.5)
    if shift := checkpoint.optional("v.std_bias", layers.width):
        scale = checkpoint.tensor("v.std_scale", layers.width)
        x = ops.append(Standardize(ops.like(x, "standardized"), x, shift, scale))
    layers.linear(ops.norm(x, None, None, layers.eps), "mm.input_projection", layers.out_width)
    return _vision(checkpoint, layers.finish(budget * pixels.merge**2), pixels, budget)


def build_unified(checkpoint: Checkpoint, max_tokens: int | None) -> Vision:
    config = checkpoint.config
    pixels = pixel_format(config, Image.Resampling.BICUBIC)
    pixels = pixels._replace(patch_size=pixels.token_size, merge=1)
    budget = _budget(max_tokens or config.size("max_soft_tokens"))
    layers = TowerLayers(checkpoint, eps=1e-5)
    x = layers.norm(layers.patches(pixels.patch_size), "v.patch_norm.1")
    x = layers.norm(
        layers.embed_patches(x, checkpoint.tensor(_KERNEL, layers.width, x.width)), "v.patch_norm.2"
    )
    x = layers.norm(layers.add_positions(x, _position_table(layers, budget), by_axis=True), "v.patch_norm.3")
    x = layers.ops.norm(layers.ops.select_rows(x), None, None, config.number("layer_norm_eps"))
    layers.linear(x, "mm.input_projection", layers.out_width)
    return _vision(checkpoint, layers.finish(budget), pixels, budget)


def _vision(checkpoint: Checkpoint, plan: Plan, pixels: PixelFormat, budget: int) -> Vision:
    return Vision(
        checkpoint=checkpoint,
        plan=plan,
        pixels=pixels,
        placeholder=_TOKEN,
        token=_TOKEN,
        markers=(_START, _END),
        max_tokens=budget,
        low_tokens=min(_BUDGETS[0], budget),
        lay_out=partial(_lay_out, pixels),
    )


class _Layers(TowerLayers):
    """Builds layers with a norm on each side of each part, and linears that may clamp."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        super().__init__(checkpoint, eps=config.number("layer_norm_eps"), centered=False)
        self._sizes = attention_sizes(config)
        self._rope = grid_rope(config, self._sizes.head_size, 100.0, (COLUMN, ROW))
        # Each half of a head is turned as if it were a whole one. In this order the usual pairs do that.
        self._rope_order = np.arange(self._sizes.head_size).reshape(2, 2, -1).swapaxes(0, 1).ravel()

    def sandwich_block(self, x: Buffer, name: str) -> Buffer:
        attended = self._self_attention(self.norm(x, f"{name}.ln1"), f"{name}.attn")
        x = self.ops.add(x, self.norm(attended, f"{name}.attn_post_norm"))
        fed_forward = self._gated_mlp(self.norm(x, f"{name}.ln2"), f"{name}.ffn")
        return self.ops.add(x, self.norm(fed_forward, f"{name}.ffn_post_norm"))

    def _self_attention(self, x: Buffer, name: str) -> Buffer:
        heads, kv_heads, head_size = self._sizes
        matrices = {}
        for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            weight = self._matrix(f"{name}_{part}", count * head_size, x.width)
            order = (np.arange(count)[:, None] * head_size + self._rope_order).ravel()
            matrices[f"{name}_{part}"] = weight if part == "v" else weight.select(order)

        def normed_and_rotated(heads: Buffer, norm: str) -> Buffer:
            weight = self.checkpoint.tensor(f"{name}_{norm}.weight", head_size).select(self._rope_order)
            return self.ops.rotary(self.ops.norm(heads, weight, None, self.eps), head_size, self._rope)

        q, k, v = self._clamped_linears(x, matrices)
        q = normed_and_rotated(q, "q_norm")
        k = normed_and_rotated(k, "k_norm")
        v = self.ops.norm(v, None, None, self.eps, size=head_size)
        attended = self.ops.attention(q, k, v, head_size, 1.0, causal=False)
        out = self._matrix(f"{name}_out", self.width, attended.width)
        return self._clamped_linears(attended, {f"{name}_out": out})[0]

    def _gated_mlp(self, x: Buffer, name: str) -> Buffer:
        config = self.checkpoint.config
        size = config.size("intermediate_size")
        names = (f"{name}_gate", f"{name}_up")
        matrices = {each: padded_outputs(self._matrix(each, size, x.width)) for each in names}
        function = nonlinearity(config, "hidden_activation", "gelu_pytorch_tanh")
        activated = self.ops.activation(function, *self._clamped_linears(x, matrices))
        down = padded_inputs(self._matrix(f"{name}_down", self.width, size))
        return self._clamped_linears(activated, {f"{name}_down": down})[0]

    def _matrix(self, name: str, outputs: int, inputs: int) -> Tensor:
        return self.checkpoint.tensor(f"{name}.weight", outputs, inputs)

    def _clamped_linears(self, x: Buffer, matrices: dict[str, Tensor]) -> list[Buffer]:
        """Applies linears to one input. Those with the same bounds on it stay neighbours, and so can fuse."""
        bounds = {name: self._bounds(f"{name}.input") for name in matrices}
        inputs = {each: self._clamp(x, each) for each in dict.fromkeys(bounds.values())}
        outputs = {name: self.ops.linear(inputs[bounds[name]], weight) for name, weight in matrices.items()}
        return [self._clamp(output, self._bounds(f"{name}.output")) for name, output in outputs.items()]

    def _bounds(self, name: str) -> tuple[float, float]:
        low, high = (self.checkpoint.optional(f"{name}_{end}", 1) for end in ("min", "max"))
        return low.values().item() if low else -math.inf, high.values().item() if high else math.inf

    def _clamp(self, x: Buffer, bounds: tuple[float, float]) -> Buffer:
        if bounds == (-math.inf, math.inf):
            return x
        return self.ops.append(Clamp(self.ops.like(x, "clamp"), x, *bounds))


def _position_table(layers: TowerLayers, longest: int) -> Tensor:
    """Gives the embeddings of each x and then of each y, as far as an image's side can reach."""
    checkpoint = layers.checkpoint
    checkpoint.require(_TABLE)
    stored = checkpoint.tensors[_TABLE].rows // 2
    table = checkpoint.tensor(_TABLE, 2, stored, layers.width)
    if longest > stored:
        cause = (
            f"unsupported: its tower knows {stored:,} positions, and an image may have {longest:,} on a side"
        )
        raise ModelError(checkpoint.source, cause)
    return table.select(np.concatenate([np.arange(longest), stored + np.arange(longest)]))


def _budget(max_tokens: int) -> int:
    """Rounds a limit down to one that the model was trained with, if there is any."""
    return max((budget for budget in _BUDGETS if budget <= max_tokens), default=max_tokens)


def _lay_out(pixels: PixelFormat, width: int, height: int, max_tokens: int) -> ImageLayout:
    """Scales the image up or down to the budget's area, and rounds each side down to whole tokens."""
    budget = _budget(max_tokens)
    factor = math.sqrt(budget * pixels.token_size**2 / (height * width))
    grid = [math.floor(factor * side / pixels.token_size) for side in (height, width)]
    if not all(grid):  # a sliver keeps one token across
        length = min(max(height, width) // min(height, width), budget)
        grid = [1, length] if width > height else [length, 1]
    rows, columns = grid
    size = (columns * pixels.token_size, rows * pixels.token_size)
    return ImageLayout(f"{_START}{_TOKEN * (rows * columns)}{_END}", ((rows, columns),), (size,))


def _read_config(model: Config, tower: Config, processor: Config) -> dict[str, Any]:
    return {
        "layer_norm_eps": tower.values.get("rms_norm_eps"),
        "merge_size": tower.values.get("pooling_kernel_size"),
        "max_soft_tokens": processor.values.get("max_soft_tokens"),
    }


def _read_tower_config(model: Config, tower: Config, processor: Config) -> dict[str, Any]:
    """Also states the defaults that a GGUF must not get, since it derives them from the other sizes."""
    sizes = {
        "head_dim": tower.size("head_dim", 64),
        "num_key_value_heads": tower.size("num_key_value_heads", 12),
    }
    return _read_config(model, tower, processor) | sizes


def _read_unified_config(model: Config, tower: Config, processor: Config) -> dict[str, Any]:
    return _read_config(model, tower, processor) | {"hidden_size": tower.size("mm_embed_dim", 3840)}


def _channels_first(tensor: Tensor, size: int, config: Config) -> Floats:
    """Reads a tensor whose columns are a patch's [y, x, channel], as [rows, channel, y, x]."""
    if tensor.columns != 3 * size * size:
        raise ModelError(config.source, f"damaged: tensor {tensor.name} is not for patches of {size} pixels")
    return tensor.values().reshape(-1, size, size, 3).transpose(0, 3, 1, 2).copy()


def _fix_tensors(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    if kernel := tensors.get(_KERNEL):
        values = _channels_first(kernel, config.size("patch_size"), config)
        return tensors | {_KERNEL: Tensor.from_array(kernel.name, values)}
    return tensors


def _fix_unified_tensors(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    size = config.size("patch_size") * config.size("merge_size")
    fixed = dict(tensors)
    for name, tensor in tensors.items():
        if name == _KERNEL or name.startswith("v.patch_norm.1."):
            values = _channels_first(tensor, size, config).reshape(tensor.shape)
            fixed[name] = Tensor.from_array(tensor.name, values)
        elif name == _TABLE and tensor.shape[1:-1] == (2,):
            by_axis = tensor.select(np.arange(tensor.rows).reshape(-1, 2).T.ravel())
            fixed[name] = replace(by_axis, shape=(2, tensor.shape[0], tensor.columns))
    return fixed


_DEFAULTS = {
    "patch_size": 16,
    "merge_size": 3,
    "max_soft_tokens": 280,
    "image_size": 224,  # llama.cpp wants the key, and has no use for it
    "image_mean": [0.0, 0.0, 0.0],
    "image_std": [1.0, 1.0, 1.0],
}
_PROJECTION = {r"^embed_vision\.(multimodal_embedder\.)?embedding_projection": "mm.input_projection"}
_GGUF_SETTINGS = {"merge_size": ("projector.scale_factor", int)}
_DECODERS = ("gemma4_text", "gemma4_unified_text")  # a GGUF does not tell them apart

TOWERS = [
    TowerFamily(
        projector="gemma4v",
        wrappers=("gemma4",),
        decoders=_DECODERS,
        build=build,
        defaults=_DEFAULTS
        | {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12},
        read_config=_read_tower_config,
        renames={
            **_PROJECTION,
            r"^vision_tower\.": "v.",
            r"^v\.patch_embedder\.input_proj": "v.patch_embd",
            r"^v\.patch_embedder\.position_embedding_table": _TABLE,
            r"^v\.encoder\.layers": "v.blk",
            r"\.linear\.": ".",
            r"self_attn\.o_proj": "attn_out",
            r"self_attn\.([qkv])_proj": r"attn_\1",
            r"self_attn\.([qk])_norm": r"attn_\1_norm",
            r"mlp\.(gate|up|down)_proj": r"ffn_\1",
            r"input_layernorm": "ln1",
            r"post_attention_layernorm": "attn_post_norm",
            r"pre_feedforward_layernorm": "ln2",
            r"post_feedforward_layernorm": "ffn_post_norm",
        },
        fix_tensors=_fix_tensors,
        gguf_settings=_GGUF_SETTINGS,
    ),
    TowerFamily(
        projector="gemma4uv",
        wrappers=("gemma4_unified",),
        decoders=_DECODERS,
        build=build_unified,
        defaults=_DEFAULTS | {"intermediate_size": 0, "num_hidden_layers": 0, "num_attention_heads": 0},
        read_config=_read_unified_config,
        renames={
            **_PROJECTION,
            r"^(vision_embedder|embed_vision)\.": "v.",
            r"^v\.patch_dense": "v.patch_embd",
            r"^v\.patch_ln": "v.patch_norm.",
            r"^v\.pos_norm": "v.patch_norm.3",
            r"^v\.pos_embedding": _TABLE,
        },
        fix_tensors=_fix_unified_tensors,
        gguf_settings=_GGUF_SETTINGS,
    ),
]
