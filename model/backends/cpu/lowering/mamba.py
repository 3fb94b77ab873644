"""Lowers the selective scan of Mamba-2."""

from octavo.model.backends.cpu.kernels.recurrent import mamba
from octavo.model.backends.cpu.lowering.builder import Lowering, ProgramBuilder
from octavo.model.backends.cpu.lowering.recurrent import add_recurrent
from octavo.model.plan import ops


def lower_mamba_scan(builder: ProgramBuilder, op: ops.MambaScan) -> None:
    add_recurrent(
        builder,
        op,
        mamba.mamba_scan,
        op.sizes.heads,
        out=op.out,
        xbc=op.xbc,
        dt=op.dt,
        constants=builder.weights.vectors([op.dt_bias, op.a, op.d], [op.sizes.heads] * 3),
        sizes=op.sizes,
        min_step=op.min_step,
        max_step=op.max_step,
    )


LOWERINGS: dict[type[ops.Op], Lowering] = {ops.MambaScan: lower_mamba_scan}
