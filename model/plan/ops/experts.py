"""A mixture of experts."""

from dataclasses import dataclass

from octavo.model.plan.ops.op import Buffer, Cost, Op, Rows, WeightUse
from octavo.model.plan.ops.rowwise import Nonlinearity
from octavo.model.weights.tensor import Tensor


@dataclass(frozen=True)
class Experts(Op):
    """A mixture of experts (MoE): each row goes through the `used` gated MLPs that it scores highest.

    Their outputs are weighted by the softmax of the scores: of those used if `normalized`, else of all.
    """

    x: Buffer
    scores: Buffer  # the router's logits
    gates: tuple[Tensor, ...]  # one for each expert, all of one type and shape; so too `ups` and `downs`
    ups: tuple[Tensor, ...]
    downs: tuple[Tensor, ...]
    function: Nonlinearity
    used: int
    normalized: bool

    input_fields = ("x", "scores")
    weight_fields = {"gates": WeightUse.MATMUL, "ups": WeightUse.MATMUL, "downs": WeightUse.MATMUL}
    caches = ()
    rows_independent = False  # back ends sort all of the batch's tokens by expert

    @property
    def cost(self) -> Cost:
        return Cost(per_token=3 * self.used * self.x.width * self.gates[0].rows)

    def check_sizes(self) -> None:
        assert self.x.rows is self.scores.rows is Rows.TOKENS and 0 < self.used <= self.scores.width
        for stack in (self.gates, self.ups, self.downs):
            assert len(stack) == self.scores.width
            assert len({(tensor.type, tensor.shape) for tensor in stack}) == 1
        assert self.gates[0].shape == self.ups[0].shape == self.downs[0].shape[::-1]
        assert self.gates[0].columns == self.x.width
