"""What the ops for images compute."""

import numpy as np

from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan.ops import Op, vision
from octavo.model.weights.types import Floats


def image_rows(op: vision.ImageRows, step: Step) -> Floats:
    out = step[op.x].copy() if op.x else np.zeros((len(step.batch.tokens), op.out.width), np.float32)
    for part in step.batch.images:
        values = part.values.reshape(len(part.values), op.stages, op.out.width)[:, op.stage]
        out[part.rows] = out[part.rows] + values if op.stage else values
    return out


def grid_embed(op: vision.GridEmbed, step: Step) -> Floats:
    rows, weights = op.terms(step.batch.only_image())
    embedded: Floats = (step[op.table][rows] * weights[:, :, None]).sum(axis=1)
    return embedded


def merge_patches(op: vision.MergePatches, step: Step) -> Floats:
    blocks = step[op.x][vision.patch_blocks(step.batch.only_image(), op.side)]
    merged: Floats = blocks.mean(axis=1) if op.mean else blocks.reshape(len(blocks), -1)
    return merged


def join_columns(op: vision.JoinColumns, step: Step) -> Floats:
    return np.hstack([step[part] for part in op.parts])


def clamp(op: vision.Clamp, step: Step) -> Floats:
    return step[op.x].clip(op.low, op.high)


def standardize(op: vision.Standardize, step: Step) -> Floats:
    return (step[op.x] - step[op.shift]) * step[op.scale]


FORWARD: dict[type[Op], Forward] = {
    vision.ImageRows: image_rows,
    vision.GridEmbed: grid_embed,
    vision.MergePatches: merge_patches,
    vision.JoinColumns: join_columns,
    vision.Clamp: clamp,
    vision.Standardize: standardize,
}
