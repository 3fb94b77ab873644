"""A model's vision part: how an image becomes a prompt's tokens, and tiles of pixels for the tower's plan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from octavo.model.plan import Plan
from octavo.model.plan.batch import Capacity, Chunk, pages_for
from octavo.model.plan.images import ImageSpan
from octavo.model.weights.checkpoint import Checkpoint

Tile: TypeAlias = NDArray[np.uint8]  # [height, width, RGB]: what the tower sees at once


class ImageLayout(NamedTuple):
    """What an image of some size becomes. It follows from the size alone."""

    text: str  # takes the placeholder's place in the prompt
    grids: tuple[tuple[int, int], ...]  # each tile's height and width in tokens, in the order of the text
    sizes: tuple[tuple[int, int], ...]  # the width and height to which the image is resized, in turn

    @property
    def tokens(self) -> int:
        """Counts the tokens whose rows come from the tower. The text may have a few more around them."""
        return sum(height * width for height, width in self.grids)


class PixelFormat(NamedTuple):
    """How a tower takes its pixels."""

    patch_size: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    resample: Image.Resampling
    mean: tuple[float, ...]  # a channel, from 0 to 1, becomes (value - mean) / std
    std: tuple[float, ...]

    @property
    def token_size(self) -> int:
        return self.patch_size * self.merge


@dataclass(frozen=True, kw_only=True)
class Vision:
    """A vision tower that is checked and ready to run, with its image processor."""

    checkpoint: Checkpoint
    plan: Plan  # from a tile's patches to its tokens' rows. Its context is the most patches in a tile.
    pixels: PixelFormat
    placeholder: str  # what the chat template writes for an image
    token: str  # the token whose rows come from the tower
    markers: tuple[str, ...] = ()  # the other control tokens in a layout's text
    max_tokens: int  # for one image
    low_tokens: int  # the limit for an image that is wanted in low detail
    lay_out: Callable[[int, int, int], ImageLayout]  # takes a width, a height and a limit on tokens
    # Whether the decoder attends both ways within a span, so that no chunk may end inside one.
    two_sided: bool = False

    @property
    def row_width(self) -> int:
        return self.plan.output.width

    @property
    def capacity(self) -> Capacity:
        """The capacity for the tower's back end: one tile, whole."""
        patches = self.plan.context_length
        tokens = patches // self.pixels.merge**2
        return Capacity(patches, tokens, 1, patches, pages_for(patches), keeps_caches=False)

    @property
    def working_bytes(self) -> int:
        """Estimates the memory that the largest tile takes in the tower, beyond the weights."""
        layer_ops = (op for op in self.plan.ops if op.out.rows is self.plan.ops[0].out.rows)
        widest_op = max(op.out.width + sum(buffer.width for buffer in op.inputs) for op in layer_ops)
        return 3 * 4 * widest_op * self.plan.context_length

    def layout(self, width: int, height: int, max_tokens: int | None = None) -> ImageLayout:
        """Works out what an image becomes. It may exceed `max_tokens` if the model has no smaller form."""
        return self.lay_out(width, height, min(max_tokens or self.max_tokens, self.max_tokens))

    def tiles(self, image: Image.Image, layout: ImageLayout) -> list[Tile]:
        """Resizes an RGB image. If it has several tiles, they are its parts and then all of it, shrunk."""
        for size in layout.sizes:
            if size != image.size:
                image = image.resize(size, self.pixels.resample)
        pixels = np.asarray(image)
        if len(layout.grids) == 1:
            return [pixels]
        side = layout.grids[0][0] * self.pixels.token_size
        corners = [(y, x) for y in range(0, image.height, side) for x in range(0, image.width, side)]
        parts = [pixels[y : y + side, x : x + side].copy() for y, x in corners]
        return [*parts, np.asarray(image.resize((side, side), self.pixels.resample))]

    def chunk_for(self, tile: Tile) -> Chunk:
        """Makes the tower's input. It has a row for each patch, as [channel, y, x] and normalized."""
        size, merge, _, mean, std = self.pixels
        height, width = tile.shape[0] // size, tile.shape[1] // size
        patches = tile.reshape(height, size, width, size, 3).transpose(0, 2, 4, 1, 3)
        rows = patches.astype(np.float32, order="C").reshape(height * width, -1)
        rows *= (1 / 255 / np.array(std)).astype(np.float32).repeat(size * size)
        rows -= np.divide(mean, std).astype(np.float32).repeat(size * size)
        pages = range(pages_for(len(rows)))
        image = ImageSpan(0, height, width, rows)
        return Chunk([0] * len(rows), 0, pages, len(rows) // merge**2, images=[image])
