"""Lowers the ops for images. Their indices are worked out from each batch, before the step."""

import numpy as np

from octavo.model.backends.cpu.kernels import vision as kernels
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.lowering.builder import Lowering, ProgramBuilder
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.plan.batch import Batch
from octavo.model.plan.ops import Op, vision
from octavo.model.weights.tensor import Tensor


class _ImageValues:
    """The rows of the batch's images, each at its row of the batch."""

    def __init__(self, inputs: Inputs, width: int) -> None:
        self.values = inputs.memory.zeros((inputs.capacity.tokens, width), np.float32)
        self.is_image = inputs.memory.zeros((inputs.capacity.tokens,), np.int32)

    def fill(self, batch: Batch) -> None:
        self.is_image[: len(batch.tokens)] = 0
        for part in batch.images:
            self.values[part.rows] = part.values
            self.is_image[part.rows] = 1


class _GridTerms:
    """The rows of a table of positions that each patch adds up, and their weights."""

    def __init__(self, inputs: Inputs, op: vision.GridEmbed) -> None:
        self._op = op
        self.indices = inputs.memory.zeros((inputs.capacity.tokens, op.num_terms), np.int32)
        self.weights = inputs.memory.zeros((inputs.capacity.tokens, op.num_terms), np.float32)

    def fill(self, batch: Batch) -> None:
        indices, weights = self._op.terms(batch.only_image())
        self.indices[: len(indices)] = indices
        self.weights[: len(weights)] = weights


class _Blocks:
    """The patches that each output row merges, and their weights in a mean."""

    def __init__(self, inputs: Inputs, side: int) -> None:
        self._side = side
        self.indices = inputs.memory.zeros((inputs.capacity.outputs, side * side), np.int32)
        self.weights = inputs.memory.zeros((inputs.capacity.outputs, side * side), np.float32)
        self.weights[:] = 1 / side**2

    def fill(self, batch: Batch) -> None:
        self.indices[: len(batch.output_rows)] = vision.patch_blocks(batch.only_image(), self._side)


def lower_image_rows(builder: ProgramBuilder, op: vision.ImageRows) -> None:
    width = op.out.width
    images = builder.inputs.derive(_ImageValues, op.stages * width)
    call = Call(
        kernels.image_rows,
        out=op.out,
        x=op.x,
        images=images.values[:, op.stage * width :],
        is_image=images.is_image,
        width=width,
        adds=op.stage > 0,
    )
    builder.add_rowwise(op.out.rows, call)


def lower_grid_embed(builder: ProgramBuilder, op: vision.GridEmbed) -> None:
    terms = builder.inputs.derive(_GridTerms, op)
    call = Call(
        kernels.weighted_rows,
        out=op.out,
        x=builder.weights.table([op.table], [op.out.width]),
        indices=terms.indices,
        weights=terms.weights,
        width=op.out.width,
        terms=op.num_terms,
    )
    builder.add_rowwise(op.out.rows, call)


def lower_merge_patches(builder: ProgramBuilder, op: vision.MergePatches) -> None:
    blocks = builder.inputs.derive(_Blocks, op.side)
    arguments = {"out": op.out, "x": op.x, "indices": blocks.indices, "width": op.x.width}
    if op.mean:
        call = Call(kernels.weighted_rows, **arguments, weights=blocks.weights, terms=op.side**2)
    else:
        call = Call(kernels.join_rows, **arguments, terms=op.side**2)
    builder.add_rowwise(op.out.rows, call)


def lower_join_columns(builder: ProgramBuilder, op: vision.JoinColumns) -> None:
    call = Call(kernels.join_columns, out=op.out, parts=op.parts, width=op.parts[0].width)
    builder.add_rowwise(op.out.rows, call)


def lower_clamp(builder: ProgramBuilder, op: vision.Clamp) -> None:
    stated = Tensor.from_array("bounds", np.array([op.low, op.high], np.float32))
    bounds = builder.weights.vectors([stated], [2])
    builder.add_rowwise(op.out.rows, Call(kernels.clamp, out=op.out, x=op.x, bounds=bounds, width=op.x.width))


def lower_standardize(builder: ProgramBuilder, op: vision.Standardize) -> None:
    affine = builder.weights.vectors([op.shift, op.scale], [op.x.width] * 2)
    call = Call(kernels.standardize, out=op.out, x=op.x, affine=affine, width=op.x.width)
    builder.add_rowwise(op.out.rows, call)


LOWERINGS: dict[type[Op], Lowering] = {
    vision.ImageRows: lower_image_rows,
    vision.GridEmbed: lower_grid_embed,
    vision.MergePatches: lower_merge_patches,
    vision.JoinColumns: lower_join_columns,
    vision.Clamp: lower_clamp,
    vision.Standardize: lower_standardize,
}
