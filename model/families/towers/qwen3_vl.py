"""The tower of Qwen3-VL and Qwen3.5: the whole image at about its own size, with a 2-D RoPE.

Qwen3-VL also gives the decoder the features of a few inner layers, which is called DeepStack.
"""

import math
import re
from functools import partial
from typing import Any

from PIL import Image

from octavo.model.errors import ModelError
from octavo.model.families.layers import attention_sizes
from octavo.model.families.towers.family import TowerFamily
from octavo.model.families.towers.layers import TowerLayers, grid_rope, pixel_format
from octavo.model.plan.images import COLUMN, ROW
from octavo.model.plan.ops import Buffer
from octavo.model.plan.ops.vision import JoinColumns
from octavo.model.vision import ImageLayout, Vision
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

_TOKEN = "<|image_pad|>"
_KERNELS = ("v.patch_embd.weight", "v.patch_embd.weight.1")  # one for each of two frames
_LEAST_TOKENS = 64  # as the published image processors say
# They allow 16,384, whose attention would take a CPU sixteen times as long. This is llama.cpp's limit too.
_USUAL_MOST_TOKENS = 4096
_LOW_TOKENS = 256


def build(checkpoint: Checkpoint, max_tokens: int | None) -> Vision:
    config = checkpoint.config
    pixels = pixel_format(config, Image.Resampling.BICUBIC)
    token_pixels = pixels.token_size**2
    if max_tokens is None:
        most_pixels = _USUAL_MOST_TOKENS * token_pixels
        max_tokens = max(1, min(config.size("max_pixels", most_pixels), most_pixels) // token_pixels)
    least_pixels = config.size("min_pixels", _LEAST_TOKENS * token_pixels)
    return Vision(
        checkpoint=checkpoint,
        plan=_layers(checkpoint).finish(max_tokens * pixels.merge**2),
        pixels=pixels,
        placeholder=_TOKEN,
        token=_TOKEN,
        max_tokens=max_tokens,
        low_tokens=min(_LOW_TOKENS, max_tokens),
        lay_out=partial(_lay_out, pixels.token_size, least_pixels),
    )


def _layers(checkpoint: Checkpoint) -> TowerLayers:
    config = checkpoint.config
    layers = TowerLayers(checkpoint, eps=1e-6)
    ops = layers.ops
    rope = grid_rope(config, attention_sizes(config).head_size, 10000.0, (ROW, COLUMN))

    def project(merged: Buffer, first: str, second: str) -> Buffer:
        activated = ops.activation("gelu", layers.linear(merged, first, merged.width))
        return layers.linear(activated, second, layers.out_width)

    # A still image fills both frames, so their kernels add up.
    first, second = (layers.patch_kernel(name).values() for name in _KERNELS)
    x = layers.embed_patches(layers.patches(layers.patch_size), Tensor.from_array("kernels", first + second))
    side = config.size("image_size") // layers.patch_size
    x = layers.add_positions(x, checkpoint.tensor("v.position_embd.weight", side * side, layers.width))
    is_deepstack = config.items("is_deepstack_layers", bool, [])
    inner_features = []
    for layer in range(config.size("num_hidden_layers")):
        x = layers.block(x, layer, rope)
        if any(is_deepstack[layer : layer + 1]):
            name = f"v.deepstack.{layer}"
            normed = layers.norm(layers.merge(x), f"{name}.norm")
            inner_features.append(project(normed, f"{name}.fc1", f"{name}.fc2"))
    rows = project(layers.merge(layers.norm(x, "v.post_ln")), "mm.0", "mm.2")
    if inner_features:
        parts = (rows, *inner_features)
        ops.append(JoinColumns(ops.buffer("features", rows.rows, len(parts) * rows.width), parts))
    return layers


def _lay_out(token_size: int, least_pixels: int, width: int, height: int, max_tokens: int) -> ImageLayout:
    """Rounds each side to whole tokens, after any scaling that brings the area within its limits."""
    most_pixels = max_tokens * token_size**2
    sides = (height, width)
    grid = [round(side / token_size) for side in sides]
    if math.prod(grid) * token_size**2 < least_pixels:
        growth = math.sqrt(least_pixels / (height * width))
        grid = [math.ceil(side * growth / token_size) for side in sides]
    if math.prod(grid) > max_tokens:
        shrinkage = math.sqrt(height * width / most_pixels)
        grid = [math.floor(side / shrinkage / token_size) for side in sides]
    # A sliver keeps one token across, and is squeezed along its length.
    rows, columns = (min(max(tokens, 1), max_tokens) for tokens in grid)
    size = (columns * token_size, rows * token_size)
    return ImageLayout(_TOKEN * (rows * columns), ((rows, columns),), (size,))


def _read_config(model: Config, tower: Config, processor: Config) -> dict[str, Any]:
    depth = tower.size("depth", 27)
    usual_deepstack = [8, 16, 24] if model.text("model_type").startswith("qwen3_vl") else []
    deepstack = tower.items("deepstack_visual_indexes", int, usual_deepstack)
    size = processor.section("size")
    return {
        "num_hidden_layers": depth,
        "num_attention_heads": tower.size("num_heads", 16),
        "image_size": math.isqrt(tower.size("num_position_embeddings", 2304)) * tower.size("patch_size", 16),
        "merge_size": tower.values.get("spatial_merge_size"),
        "is_deepstack_layers": [layer in deepstack for layer in range(min(depth, 4096))],
        "min_pixels": processor.values.get("min_pixels") or size.values.get("shortest_edge"),
        "max_pixels": processor.values.get("max_pixels") or size.values.get("longest_edge"),
    }


def _fix_tensors(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Splits the patch kernel by frame, and numbers each DeepStack merger by the layer that it follows."""
    layers = [layer for layer, marked in enumerate(config.items("is_deepstack_layers", bool)) if marked]
    fixed = {}
    for name, tensor in tensors.items():
        merger = re.fullmatch(r"v\.deepstack_merger_list\.([0-9]{1,9})\.(?:linear_)?(.+)", name)
        if merger and int(merger[1]) < len(layers):
            fixed[f"v.deepstack.{layers[int(merger[1])]}.{merger[2]}"] = tensor
        elif name == _KERNELS[0]:
            if len(tensor.shape) != 5 or tensor.shape[2] != len(_KERNELS):
                raise ModelError(config.source, "unsupported: its patches do not span two frames")
            kernels = tensor.values()
            for frame, kernel in enumerate(_KERNELS):
                fixed[kernel] = Tensor.from_array(tensor.name, kernels[:, :, frame].copy())
        else:
            fixed[name] = tensor
    return fixed


TOWERS = [
    TowerFamily(
        projector="qwen3vl_merger",
        wrappers=("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        decoders=("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text"),
        build=build,
        defaults={"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16, "merge_size": 2},
        read_config=_read_config,
        renames={
            r"^visual\.": "v.",
            r"^v\.patch_embed\.proj": "v.patch_embd",
            r"^v\.pos_embed": "v.position_embd",
            r"^v\.merger\.norm": "v.post_ln",
            r"^v\.merger\.linear_fc1": "mm.0",
            r"^v\.merger\.linear_fc2": "mm.2",
            r"^v\.blocks": "v.blk",
            r"norm([12])": r"ln\1",
            r"attn\.qkv": "attn_qkv",
            r"attn\.proj": "attn_out",
            r"mlp\.linear_fc1": "ffn_up",
            r"mlp\.linear_fc2": "ffn_down",
        },
        fix_tensors=_fix_tensors,
        gguf_settings={
            "merge_size": ("spatial_merge_size", int),
            "is_deepstack_layers": ("is_deepstack_layers", list),
            "min_pixels": ("image_min_pixels", int),
            "max_pixels": ("image_max_pixels", int),
        },
    )
]
