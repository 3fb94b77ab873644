"""SmolVLM and Idefics3: SigLIP on square tiles of the image, and then on all of it shrunk to one tile."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

from octavo.model.errors import ModelError
from octavo.model.families.towers.family import TowerFamily
from octavo.model.families.towers.layers import SIGLIP_RENAMES, TowerLayers, pixel_format
from octavo.model.vision import ImageLayout, Vision
from octavo.model.weights.checkpoint import Checkpoint, Config

_IMAGE = "<image>"
_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # whatever the processor's settings say
_USUAL_TILES = 4  # along the longer edge


def build(checkpoint: Checkpoint, max_tokens: int | None) -> Vision:
    config = checkpoint.config
    pixels = pixel_format(config, Image.Resampling.LANCZOS)
    layers = TowerLayers(checkpoint, eps=config.number("layer_norm_eps"))
    layers.linear(layers.merge(layers.siglip()), "mm.model.fc", layers.out_width)
    tile = config.size("image_size")
    edge = min(config.size("longest_edge", _USUAL_TILES * tile), _LONGEST_EDGE)
    tiling = _Tiling(tile, tile // pixels.token_size, edge, config.flag("do_image_splitting", True))
    most = tiling.at_edge(1, 1, edge).tokens
    return Vision(
        checkpoint=checkpoint,
        plan=layers.finish((tile // pixels.patch_size) ** 2),
        pixels=pixels,
        placeholder=_IMAGE,
        token=_IMAGE,
        markers=(_AROUND,),
        max_tokens=max(min(max_tokens or most, most), tiling.side**2),
        low_tokens=tiling.side**2,
        lay_out=tiling.lay_out,
    )


@dataclass(frozen=True)
class _Tiling:
    tile: int  # pixels along a tile's side
    side: int  # tokens along it
    longest_edge: int
    splits: bool

    def lay_out(self, width: int, height: int, max_tokens: int) -> ImageLayout:
        """Takes the longest edge, in whole tiles if it must be shortened, that keeps within the limit."""
        edge = self.longest_edge
        while (layout := self.at_edge(width, height, edge)).tokens > max_tokens and edge > self.tile:
            edge = (edge - 1) // self.tile * self.tile
        return layout

    def at_edge(self, width: int, height: int, edge: int) -> ImageLayout:
        """Scales the image up or down to this longest edge, and then stretches it to whole tiles."""
        width, height = _with_longest_edge(width, height, edge)
        scaled = (width, max(height, 1)) if width >= height else (max(width, 1), height)
        columns, rows = self._whole_tiles(*scaled) if self.splits else (1, 1)
        tokens = _IMAGE * self.side**2
        text = f"{_AROUND}<global-img>{tokens}{_AROUND}"
        tiles = 1
        if rows * columns > 1:
            lines = (
                "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tokens}" for column in range(columns))
                for row in range(rows)
            )
            text = "\n".join([*lines, "", text])
            tiles += rows * columns
        stretched = (columns * self.tile, rows * self.tile)
        return ImageLayout(text, ((self.side, self.side),) * tiles, (scaled, stretched))

    def _whole_tiles(self, width: int, height: int) -> tuple[int, int]:
        """Counts the tiles across and down. The longer edge is rounded up first, and the other follows it."""
        longer = -(-max(width, height) // self.tile)
        across, down = _in_proportion(width, height, longer * self.tile)
        return max(1, -(-across // self.tile)), max(1, -(-down // self.tile))


def _in_proportion(width: int, height: int, edge: int) -> tuple[int, int]:
    """Scales the longer edge to `edge`. The other is rounded down, from the float that transformers gets."""
    ratio = width / height
    return (edge, int(edge / ratio)) if width >= height else (int(edge * ratio), edge)


def _with_longest_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    """Scales the longer edge to `edge`, and the other to an even length."""
    across, down = _in_proportion(width, height, edge)
    return (across, down + down % 2) if width >= height else (across + across % 2, down)


def _read_config(model: Config, tower: Config, processor: Config) -> dict[str, Any]:
    tile = processor.section("max_image_size").optional_size("longest_edge")
    if tile not in (None, tower.size("image_size", _DEFAULTS["image_size"])):
        raise ModelError(
            processor.source, f"unsupported: tiles of {tile} pixels are not the tower's own size"
        )
    return {
        "merge_size": model.values.get("scale_factor"),
        "longest_edge": processor.section("size").values.get("longest_edge"),
        "do_image_splitting": processor.values.get("do_image_splitting"),
    }


_DEFAULTS: dict[str, Any] = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "merge_size": 2,
}

TOWERS = [
    TowerFamily(
        projector="idefics3",
        wrappers=("idefics3", "smolvlm"),
        decoders=("llama",),
        build=build,
        defaults=_DEFAULTS,
        read_config=_read_config,
        renames={
            r"^vision_model\.": "v.",
            r"^connector\.modality_projection\.proj": "mm.model.fc",
            **SIGLIP_RENAMES,
        },
        gguf_settings={
            "merge_size": ("projector.scale_factor", int),
            "longest_edge": ("preproc_image_size", int),
        },
    )
]
