"""The ops that bring images into a plan, and those that only vision towers need."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from octavo.model.plan.images import ImageSpan
from octavo.model.plan.ops.op import Buffer, Cost, Op, Rows, WeightUse
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Floats


@dataclass(frozen=True)
class ImageRows(Op):
    """Puts the rows of the batch's images into `x`, and leaves the rows of its text as they are.

    An image's row is `stages` runs of columns. The first replaces a token's embedding. Any others are added
    to the outputs of the first layers, which is called DeepStack.
    """

    x: Buffer | None  # None in a tower, where every row is an image's
    stage: int
    stages: int

    input_fields = ("x",)
    weight_fields = {}
    caches = ()
    rows_independent = False  # the batch says of every token whether it is an image's
    cost = Cost()

    def check_sizes(self) -> None:
        assert self.out.rows is Rows.TOKENS and 0 <= self.stage < self.stages
        assert self.x.width == self.out.width if self.x else self.stage == 0


@dataclass(frozen=True)
class GridEmbed(Op):
    """Gives each patch of a tower's image a position embedding: a weighted sum of some rows of `table`.

    A "square" table is a grid, which is stretched over the image bilinearly with its corners aligned.
    An "axes" table has a row for each x and then one for each y, and a patch adds up its two.
    """

    table: Tensor
    kind: Literal["square", "axes"]

    input_fields = ()
    weight_fields = {"table": WeightUse.UNQUANTIZED}
    caches = ()
    rows_independent = False
    cost = Cost()

    @property
    def num_terms(self) -> int:
        return 4 if self.kind == "square" else 2

    def terms(self, image: ImageSpan) -> tuple[NDArray[np.integer], Floats]:
        """Returns each patch's rows of the table and their weights, both [patches, num_terms]."""
        y, x = np.divmod(np.arange(image.height * image.width), image.width)
        if self.kind == "axes":
            if max(image.height, image.width) > self.table.rows // 2:
                raise ValueError("invalid batch: an image is larger than the table of positions")
            return np.stack([x, self.table.rows // 2 + y], axis=1), np.ones((len(x), 2), np.float32)
        side = math.isqrt(self.table.rows)
        ys, y_weights = _neighbours(y, image.height, side)
        xs, x_weights = _neighbours(x, image.width, side)
        rows = ys[:, :, None] * side + xs[:, None]
        weights = y_weights[:, :, None] * x_weights[:, None]
        return rows.reshape(-1, 4), weights.reshape(-1, 4).astype(np.float32)

    def check_sizes(self) -> None:
        assert self.out.rows is Rows.TOKENS and self.out.width == self.table.columns


def _neighbours(
    index: NDArray[np.integer], length: int, side: int
) -> tuple[NDArray[np.integer], NDArray[np.float64]]:
    """Finds the two of `side` points between which each of `length` points lies, and their shares of it."""
    place = index * (side - 1) / max(length - 1, 1)
    before = place.astype(np.int64)
    beyond = place - before
    return np.stack([before, np.minimum(before + 1, side - 1)], 1), np.stack([1 - beyond, beyond], 1)


@dataclass(frozen=True)
class MergePatches(Op):
    """Makes one output row of each square block of a tower's patches: their mean, or all side by side."""

    x: Buffer
    side: int
    mean: bool

    input_fields = ("x",)
    weight_fields = {}
    caches = ()
    rows_independent = False
    cost = Cost()

    def check_sizes(self) -> None:
        assert self.x.rows is Rows.TOKENS and self.out.rows is Rows.OUTPUTS
        assert self.out.width == self.x.width * (1 if self.mean else self.side**2)


def patch_blocks(image: ImageSpan, side: int) -> NDArray[np.integer]:
    """Lists the patches of each block, both row by row: [blocks, side * side]."""
    patches = np.arange(image.height * image.width).reshape(image.height // side, side, -1, side)
    return patches.swapaxes(1, 2).reshape(-1, side * side)


@dataclass(frozen=True)
class JoinColumns(Op):
    """Lays buffers side by side."""

    parts: tuple[Buffer, ...]

    input_fields = ("parts",)
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()

    def check_sizes(self) -> None:
        assert all(part.rows is self.out.rows for part in self.parts)
        assert all(part.width * len(self.parts) == self.out.width for part in self.parts)


@dataclass(frozen=True)
class Clamp(Op):
    x: Buffer
    low: float
    high: float

    input_fields = ("x",)
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()


@dataclass(frozen=True)
class Standardize(Op):
    """Computes (x - shift) * scale, column by column."""

    x: Buffer
    shift: Tensor
    scale: Tensor

    input_fields = ("x",)
    weight_fields = {"shift": WeightUse.UNQUANTIZED, "scale": WeightUse.UNQUANTIZED}
    caches = ()
    rows_independent = True
    cost = Cost()

    def check_sizes(self) -> None:
        assert self.shift.shape == self.scale.shape == (self.x.width,)
