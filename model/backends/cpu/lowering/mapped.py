"""Lowers the look-up in a table that stays in its file."""

import numpy as np

from octavo.model.backends.cpu.kernels import embed
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.lowering.builder import Lowering, ProgramBuilder
from octavo.model.backends.cpu.panels import PanelLayout
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.plan import ops
from octavo.model.plan.batch import Batch


class _BatchRows:
    """A table's row for each token of the batch, still quantized, and packed as any other matrix is."""

    def __init__(self, inputs: Inputs, op: ops.MappedEmbed, layout: PanelLayout) -> None:
        tokens = inputs.capacity.tokens
        self._op = op
        self._gather = op.table.gatherer()
        self._layout = layout
        self.groups = layout.allocate(tokens, inputs.memory.zeros)
        self.indices = inputs.memory.zeros((tokens,), np.int32)
        self.indices[:] = np.arange(tokens)

    def fill(self, batch: Batch) -> None:
        self._layout.pack(self._gather(self._op.indices(batch)), self.groups)


def lower_mapped_embed(builder: ProgramBuilder, op: ops.MappedEmbed) -> None:
    """Has the batch's rows fetched before each step, so that the usual kernel can dequantize them."""
    layout = builder.weights.layout(op.table)
    rows = builder.inputs.derive(_BatchRows, op, layout)
    call = Call(embed.embed, out=op.out, table=rows.groups, indices=rows.indices, layout=layout)
    builder.add_rowwise(op.out.rows, call)


LOWERINGS: dict[type[ops.Op], Lowering] = {ops.MappedEmbed: lower_mapped_embed}
