"""The layers that vision towers share."""

from dataclasses import replace

import numpy as np
from PIL import Image

from octavo.model.errors import ModelError
from octavo.model.families.layers import attention_sizes, nonlinearity
from octavo.model.plan import Plan
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Buffer, Rope, Rows
from octavo.model.plan.ops.vision import GridEmbed, ImageRows, MergePatches
from octavo.model.vision import PixelFormat
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Q8_0, Bytes

_MAX_PATCHES = 1 << 17  # in a tile. Attention over so many takes hours.

# How transformers names SigLIP's tensors, once the module that holds it has become "v.".
SIGLIP_RENAMES = {
    r"^v\.embeddings\.patch_embedding": "v.patch_embd",
    r"^v\.embeddings\.position_embedding": "v.position_embd",
    r"^v\.post_layernorm": "v.post_ln",
    r"^v\.encoder\.layers": "v.blk",
    r"self_attn\.(q|k|v|out)_proj": r"attn_\1",
    r"layer_norm([12])": r"ln\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
}


def pixel_format(config: Config, resample: Image.Resampling) -> PixelFormat:
    """Reads how a tower takes its pixels. `resample` is the filter of the family's image processor."""
    stated = config.values.get("resample", resample)
    mean = config.values["image_mean"]
    if stated not in list(Image.Resampling):
        raise ModelError(
            config.source, f"damaged: resample must be one of Pillow's filters, not {stated!r:.60}"
        )
    if type(mean) is not list or len(mean) != 3 or not set(map(type, mean)) <= {int, float}:
        raise ModelError(config.source, f"damaged: image_mean must be a list of 3 numbers, not {mean!r:.60}")
    std = config.numbers("image_std", 3)
    return PixelFormat(
        config.size("patch_size"),
        config.size("merge_size"),
        Image.Resampling(stated),
        tuple(mean),
        tuple(std),
    )


class TowerLayers:
    """Appends whole layers to a tower's plan, and finds their weights in the checkpoint by name."""

    def __init__(self, checkpoint: Checkpoint, *, eps: float, centered: bool = True) -> None:
        config = checkpoint.config
        self.ops = PlanBuilder()
        self.checkpoint = checkpoint
        self.width = config.size("hidden_size")
        self.out_width = config.size("projection_dim")
        self.patch_size = config.size("patch_size")
        self.merge_size = config.size("merge_size")
        self.eps = eps
        self._centered = centered

    def patches(self, size: int) -> Buffer:
        """Takes the tower's input: the pixels of square patches of this size."""
        return self.ops.append(
            ImageRows(self.ops.buffer("patches", Rows.TOKENS, 3 * size * size), None, 0, 1)
        )

    def patch_kernel(self, name: str = "v.patch_embd.weight") -> Tensor:
        """Gives the kernel of the convolution that embeds patches, as a matrix."""
        return self.checkpoint.tensor(name, self.width, 3, self.patch_size, self.patch_size).flattened()

    def embed_patches(self, patches: Buffer, weight: Tensor) -> Buffer:
        """Applies the first linear. In a flat patch, rounding the pixels would lose faint marks."""
        bias = self.checkpoint.optional("v.patch_embd.bias", self.width)
        return self.ops.linear(patches, weight, bias, sensitive=True)

    def add_positions(self, x: Buffer, table: Tensor, *, by_axis: bool = False) -> Buffer:
        op = GridEmbed(self.ops.like(x, "positions"), table, "axes" if by_axis else "square")
        return self.ops.add(x, self.ops.append(op))

    def norm(self, x: Buffer, name: str) -> Buffer:
        weight = self.checkpoint.tensor(f"{name}.weight", x.width)
        bias = self.checkpoint.optional(f"{name}.bias", x.width)
        return self.ops.norm(x, weight, bias, self.eps, centered=self._centered)

    def weights(self, name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor | None]:
        weight = self.checkpoint.tensor(f"{name}.weight", outputs, inputs)
        return weight, self.checkpoint.optional(f"{name}.bias", outputs)

    def linear(self, x: Buffer, name: str, outputs: int) -> Buffer:
        return self.ops.linear(x, *self.weights(name, outputs, x.width))

    def block(self, x: Buffer, layer: int, rope: Rope | None = None) -> Buffer:
        """Applies a layer of the usual vision transformer: attention and an MLP, each after a norm."""
        name = f"v.blk.{layer}"
        x = self.ops.add(x, self._attention(self.norm(x, f"{name}.ln1"), f"{name}.attn", rope))
        return self.ops.add(x, self._mlp(self.norm(x, f"{name}.ln2"), f"{name}.ffn"))

    def siglip(self) -> Buffer:
        """Applies all of SigLIP, to a square tile of its own size."""
        config = self.checkpoint.config
        if config.size("image_size") % (self.patch_size * self.merge_size):
            raise ModelError(config.source, "damaged: its image_size is no whole number of tokens")
        side = config.size("image_size") // self.patch_size
        x = self.embed_patches(self.patches(self.patch_size), self.patch_kernel())
        table = self.checkpoint.tensor("v.position_embd.weight", side * side, self.width)
        x = self.ops.add(x, self.ops.embed(table, "positions"))
        for layer in range(config.size("num_hidden_layers")):
            x = self.block(x, layer)
        return self.norm(x, "v.post_ln")

    def merge(self, x: Buffer, *, mean: bool = False, side: int | None = None) -> Buffer:
        """Makes a token of each block of patches: their mean, or all of them side by side."""
        side = side or self.merge_size
        out = self.ops.buffer("merged", Rows.OUTPUTS, x.width if mean else x.width * side**2)
        return self.ops.append(MergePatches(out, x, side, mean))

    def finish(self, max_patches: int) -> Plan:
        if max_patches > _MAX_PATCHES:
            cause = (
                f"unsupported: an image would have {max_patches:,} patches, and {_MAX_PATCHES:,} is the most"
            )
            raise ModelError(self.checkpoint.source, cause)
        return self.ops.finish(max_patches)

    def _attention(self, x: Buffer, name: str, rope: Rope | None) -> Buffer:
        heads, _, head_size = attention_sizes(self.checkpoint.config)
        width = heads * head_size
        if f"{name}_qkv.weight" in self.checkpoint:
            weight, bias = self.weights(f"{name}_qkv", 3 * width, x.width)
            parts = np.arange(3 * width).reshape(3, width)
            q, k, v = (self.ops.linear(x, weight.select(rows), bias and bias.select(rows)) for rows in parts)
        else:
            q, k, v = (self.linear(x, f"{name}_{part}", width) for part in "qkv")
        if rope:
            q = self.ops.rotary(q, head_size, rope)
            k = self.ops.rotary(k, head_size, rope)
        attended = self.ops.attention(q, k, v, head_size, head_size**-0.5, causal=False)
        return self.linear(attended, f"{name}_out", self.width)

    def _mlp(self, x: Buffer, name: str) -> Buffer:
        config = self.checkpoint.config
        size = config.size("intermediate_size")
        up, up_bias = self.weights(f"{name}_up", size, x.width)
        down, down_bias = self.weights(f"{name}_down", self.width, size)
        hidden = self.ops.linear(x, padded_outputs(up), up_bias and padded_outputs(up_bias))
        activated = self.ops.activation(nonlinearity(config, "hidden_act", "gelu_pytorch_tanh"), hidden)
        return self.ops.linear(activated, padded_inputs(down), down_bias)


def padded_inputs(weight: Tensor) -> Tensor:
    """Adds columns of zeros up to a whole block, so that the matrix can be quantized.

    The MLPs of the larger towers are 4,304 wide, which would leave a third of their work in floats.
    """
    extra = -weight.columns % Q8_0.block_size
    if not extra:
        return weight

    def read(start: int, stop: int) -> Bytes:
        return np.pad(weight.read(start, stop), [(0, 0), (0, weight.type.nbytes(extra))])

    return replace(weight, shape=(*weight.shape[:-1], weight.columns + extra), read=read)


def padded_outputs(weight: Tensor) -> Tensor:
    """Widens a matrix or a bias to feed `padded_inputs`. The outputs that it adds meet only zeros there."""
    outputs = weight.shape[0]
    extra = -outputs % Q8_0.block_size
    return weight.select(np.arange(outputs + extra).clip(max=outputs - 1)) if extra else weight


def grid_rope(config: Config, head_size: int, theta: float, axes: tuple[int, int]) -> Rope:
    """Makes a 2-D RoPE. The first half of the pairs turn by one of the axes, and the rest by the other."""
    if head_size % 4:
        raise ModelError(config.source, f"damaged: a 2-D RoPE cannot turn a head of {head_size}")
    pairs = head_size // 4
    base = float(config.section("rope_parameters").number("rope_theta", theta))
    frequencies = base ** (np.arange(pairs) / -pairs)
    return Rope(np.tile(frequencies, 2), axes=tuple(axis for axis in axes for _ in range(pairs)))
