"""Applies the layers that follow pooling, whichever back end computed the hidden states."""

from typing import TypeAlias, cast

import numpy as np

from octavo.model.backends.reference import rowwise
from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan import ops
from octavo.model.plan.head import Head
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Floats

_Values: TypeAlias = dict[ops.Buffer | Tensor, Floats]


class HeadRunner:
    """Holds a head's weights, which it reads at once, and runs it on one vector at a time."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self._weights: _Values = {weight: weight.values() for op in head.ops for weight in op.weights}

    def __call__(self, pooled: Floats) -> Floats:
        values: _Values = {self.head.input: pooled[None], **self._weights}
        step = cast(Step, values)  # these ops only look up their operands
        with np.errstate(all="ignore"):  # a fault shows in the result
            for op in self.head.ops:
                values[op.out] = _FORWARD[type(op)](op, step)
        vector: Floats = values[self.head.output][0]
        return vector


def _linear(op: ops.Linear, step: Step) -> Floats:
    """Multiplies without BLAS, whose threads would contend with the model's, and may change a sum's order."""
    out: Floats = np.einsum("ri,oi->ro", step[op.x], step[op.weight])
    return out if op.bias is None else out + step[op.bias]


_FORWARD: dict[type[ops.Op], Forward] = {**rowwise.FORWARD, ops.Linear: _linear}
