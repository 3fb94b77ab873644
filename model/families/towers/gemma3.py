"""Gemma 3's tower: SigLIP on the image squeezed to a square, then the mean of each block of patches."""

import math
from typing import Any

from PIL import Image

from octavo.model.families.towers.family import TowerFamily
from octavo.model.families.towers.layers import SIGLIP_RENAMES, TowerLayers, pixel_format
from octavo.model.vision import ImageLayout, Vision
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

_START = "<start_of_image>"
_END = "<end_of_image>"
_TOKEN = "<image_soft_token>"
_NORM = "mm.soft_emb_norm.weight"


def build(checkpoint: Checkpoint, max_tokens: int | None) -> Vision:
    config = checkpoint.config
    pixels = pixel_format(config, Image.Resampling.BILINEAR)
    layers = TowerLayers(checkpoint, eps=config.number("layer_norm_eps"))
    pooled = layers.merge(layers.siglip(), mean=True)
    normed = layers.ops.norm(pooled, checkpoint.tensor(_NORM, layers.width), None, layers.eps)
    projection = checkpoint.tensor("mm.input_projection.weight", layers.width, layers.out_width)
    layers.ops.linear(normed, projection.transposed())
    size = config.size("image_size")
    side = size // pixels.token_size
    # Many GGUFs end their vocabulary just before the token. Any other will do, since its rows are replaced.
    token = _TOKEN if checkpoint.vocabulary.has(_TOKEN) else "<pad>"
    layout = ImageLayout(f"\n\n{_START}{token * side**2}{_END}\n\n", ((side, side),), ((size, size),))
    return Vision(
        checkpoint=checkpoint,
        plan=layers.finish((size // pixels.patch_size) ** 2),
        pixels=pixels,
        placeholder=_START,
        token=token,
        markers=(_START, _END),
        max_tokens=layout.tokens,
        low_tokens=layout.tokens,
        lay_out=lambda width, height, max_tokens: layout,
    )


def _read_config(model: Config, tower: Config, processor: Config) -> dict[str, Any]:
    patches = tower.size("image_size", 224) // tower.size("patch_size", 16)
    return {"merge_size": patches // math.isqrt(model.size("mm_tokens_per_image", 256))}


def _fix_tensors(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Adds 1 to the weight of Gemma's own norm, and drops SigLIP's pooling head, which some files keep."""
    return {
        name: Tensor.from_array(tensor.name, tensor.values() + 1) if name == _NORM else tensor
        for name, tensor in tensors.items()
        if not name.startswith("v.head.")
    }


TOWERS = [
    TowerFamily(
        projector="gemma3",
        wrappers=("gemma3",),
        decoders=("gemma3_text",),
        build=build,
        defaults={
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "image_size": 224,
            "patch_size": 16,
            "merge_size": 4,
        },
        read_config=_read_config,
        renames={
            r"^vision_tower\.(vision_model\.)?": "v.",
            r"^multi_modal_projector\.mm_": "mm.",
            r"projection_weight$": "projection.weight",
            **SIGLIP_RENAMES,
        },
        fix_tensors=_fix_tensors,
        gguf_settings={"merge_size": ("projector.scale_factor", int)},
    )
]
