"""The selective scan of Mamba-2."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from octavo.model.plan.caches import Cache, StateCache
from octavo.model.plan.ops.op import Buffer, Cost, Op, Rows, WeightUse
from octavo.model.weights.tensor import Tensor

_SPARE_FLOATS = 16  # a cache line, so that every head's matrix starts on one


class MambaSizes(NamedTuple):
    heads: int
    head_size: int
    state_size: int
    groups: int  # of neighbouring heads, which share one B and one C

    @property
    def inner_width(self) -> int:
        """The width of x, and of the output."""
        return self.heads * self.head_size

    @property
    def xbc_width(self) -> int:
        return self.inner_width + 2 * self.groups * self.state_size

    @property
    def matrix_floats(self) -> int:
        return self.head_size * self.state_size

    @property
    def head_floats(self) -> int:
        """What a head keeps: its matrix, and then a few floats that a back end may use as it likes."""
        return self.matrix_floats + _SPARE_FLOATS


@dataclass(frozen=True)
class MambaScan(Op):
    """Mamba-2's state space model (SSM). Each head carries a matrix S, [head_size, state_size].

    For each token in turn, with step = softplus(dt + dt_bias):

        S = exp(step * A) * S + step * outer(x, B)
        y = S @ C + D * x
    """

    xbc: Buffer  # x for each head, then B for each group, then C for each group
    dt: Buffer  # one for each head, as in the three weights
    dt_bias: Tensor
    a: Tensor  # negative
    d: Tensor
    sizes: MambaSizes
    min_step: float = 0.0
    max_step: float = math.inf

    input_fields = ("xbc", "dt")
    weight_fields = dict.fromkeys(("dt_bias", "a", "d"), WeightUse.UNQUANTIZED)
    rows_independent = False

    @property
    def caches(self) -> tuple[Cache, ...]:
        return (StateCache(self.sizes.heads * self.sizes.head_floats),)

    @property
    def cost(self) -> Cost:
        # Two multiply-adds for each element, and one of floats takes as long as three in a quantized matmul.
        return Cost(per_token=6 * self.sizes.heads * self.sizes.matrix_floats)

    def check_sizes(self) -> None:
        sizes = self.sizes
        assert self.out.rows is self.xbc.rows is self.dt.rows is Rows.TOKENS
        assert sizes.heads % sizes.groups == 0
        assert self.out.width == sizes.inner_width and self.xbc.width == sizes.xbc_width
        assert self.dt.width == sizes.heads
        assert self.dt_bias.shape == self.a.shape == self.d.shape == (sizes.heads,)
