"""What the selective scan of Mamba-2 computes."""

import numpy as np

from octavo.model.backends.reference.recurrent import each_run, softplus
from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan import ops
from octavo.model.weights.types import Floats


def mamba_scan(op: ops.MambaScan, step: Step) -> Floats:
    sizes = op.sizes
    xbc = step[op.xbc]
    x = xbc[:, : sizes.inner_width].reshape(-1, sizes.heads, sizes.head_size)
    by_group = xbc[:, sizes.inner_width :].reshape(-1, 2, sizes.groups, sizes.state_size)
    by_head = by_group.repeat(sizes.heads // sizes.groups, axis=2)
    b = by_head[:, 0, :, None, :]  # [rows, heads, 1, state_size]
    c = by_head[:, 1, :, :, None]  # [rows, heads, state_size, 1]
    steps = softplus(step[op.dt] + step[op.dt_bias]).clip(op.min_step, op.max_step)  # [rows, heads]
    decays = np.exp(steps * step[op.a])

    out: Floats = x * step[op.d][:, None]
    for rows, flat_state in each_run(op, step):
        matrices = flat_state.reshape(sizes.heads, -1)[:, : sizes.matrix_floats]
        state = matrices.reshape(sizes.heads, sizes.head_size, sizes.state_size)
        for row in rows:
            state *= decays[row, :, None, None]
            state += (steps[row, :, None] * x[row])[..., None] * b[row]
            out[row] += (state @ c[row])[..., 0]
    return out.reshape(-1, sizes.inner_width)


FORWARD: dict[type[ops.Op], Forward] = {ops.MambaScan: mamba_scan}
