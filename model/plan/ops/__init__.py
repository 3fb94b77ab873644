"""The ops of a plan, and the buffers that they pass to each other.

Each op writes a new buffer and changes none, which leaves a back end free to fuse ops and to reuse memory.
`backends/reference/` defines what each op computes.

A new op is a subclass of `Op` here, and a function in the reference back end. Any other back end, and tensor
parallelism, refuse a model that has the op until they are taught it too.
"""

from octavo.model.plan.ops.attention import Attention, Rope, Rotary, SharedAttention
from octavo.model.plan.ops.collectives import AllReduce, Collective, Gather, Receive, Send
from octavo.model.plan.ops.experts import Experts
from octavo.model.plan.ops.mamba import MambaScan, MambaSizes
from octavo.model.plan.ops.mapped import MappedEmbed
from octavo.model.plan.ops.op import Buffer, Cost, Op, Rows, WeightUse, unsupported_op
from octavo.model.plan.ops.recurrent import CausalConv, GatedDeltaRule
from octavo.model.plan.ops.rowwise import (
    Activation,
    Add,
    Embed,
    Index,
    Linear,
    Nonlinearity,
    Norm,
    Scale,
    ScaleByPosition,
    SelectRows,
    SliceColumns,
)

__all__ = [
    "Activation",
    "Add",
    "AllReduce",
    "Attention",
    "Buffer",
    "CausalConv",
    "Collective",
    "Cost",
    "Embed",
    "Experts",
    "GatedDeltaRule",
    "Gather",
    "Index",
    "Linear",
    "MambaScan",
    "MambaSizes",
    "MappedEmbed",
    "Nonlinearity",
    "Norm",
    "Op",
    "Receive",
    "Rope",
    "Rotary",
    "Rows",
    "Scale",
    "ScaleByPosition",
    "SelectRows",
    "Send",
    "SharedAttention",
    "SliceColumns",
    "WeightUse",
    "unsupported_op",
]
