"""A mixture of experts."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from octavo.model.plan.ops.op import Buffer, Cost, Op, WeightUse
from octavo.model.plan.ops.rowwise import Nonlinearity
from octavo.model.weights.tensor import Tensor

Scoring: TypeAlias = Literal["softmax", "sigmoid"]


class Router(NamedTuple):
    """How a token's logits choose its experts, and weigh their outputs.

    `scoring` turns the logits into probabilities, and the `used` highest are chosen. An expert's weight is
    its probability times `factor`. A normalized softmax equals a softmax over the chosen logits alone.
    """

    used: int
    normalized: bool = True  # whether the weights are divided by `epsilon` plus the chosen probabilities' sum
    scoring: Scoring = "softmax"
    epsilon: float = 0.0
    factor: float = 1.0
    # Neighbouring experts form groups. Only the `groups_used` whose two best experts sum highest are open.
    groups: int = 1
    groups_used: int = 1

    def fits(self, experts: int) -> bool:
        """Whether it can choose among this many experts."""
        if experts % self.groups or not 0 < self.groups_used <= self.groups:
            return False
        group_size = experts // self.groups
        return 0 < self.used <= self.groups_used * group_size and (self.groups == 1 or group_size > 1)


class ClampedSwiGlu(NamedTuple):
    """gpt-oss's activation: (u + 1) * g * sigmoid(alpha * g), where g <= limit and |u| <= limit."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Experts(Op):
    """A mixture of experts (MoE): each row goes through the MLPs that the router chooses for it.

    An expert computes down(function(gate(x)) * up(x)), or down(function(up(x))) if there are no gates.
    """

    x: Buffer
    scores: Buffer  # the router's logits
    gates: tuple[Tensor, ...]  # one for each expert, all of one type and shape; so too `ups` and `downs`
    ups: tuple[Tensor, ...]
    downs: tuple[Tensor, ...]
    function: Nonlinearity | ClampedSwiGlu
    router: Router
    selection_bias: Tensor | None = None  # [experts], added to the probabilities to choose but not to weigh
    scales: Tensor | None = None  # [experts], a factor on each one's weight
    gate_bias: Tensor | None = None  # [experts, outputs]; so too the other two
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    input_fields = ("x", "scores")
    weight_fields = {
        **dict.fromkeys(("gates", "ups", "downs"), WeightUse.MATMUL),
        **dict.fromkeys(
            ("selection_bias", "scales", "gate_bias", "up_bias", "down_bias"), WeightUse.UNQUANTIZED
        ),
    }
    caches = ()
    rows_independent = True

    @property
    def cost(self) -> Cost:
        matrices = 3 if self.gates else 2
        return Cost(per_token=matrices * self.router.used * self.x.width * self.ups[0].rows)

    def check_sizes(self) -> None:
        count = self.scores.width
        assert self.x.rows is self.scores.rows and self.router.fits(count)
        shape = (self.ups[0].rows, self.x.width)
        projections = [(self.ups, self.up_bias, shape), (self.downs, self.down_bias, shape[::-1])]
        if self.gates:
            projections.append((self.gates, self.gate_bias, shape))
        else:
            assert self.gate_bias is None and not isinstance(self.function, ClampedSwiGlu)
        for stack, bias, expected in projections:
            assert len(stack) == count
            assert {(tensor.type, tensor.shape) for tensor in stack} == {(stack[0].type, expected)}
            assert bias is None or bias.shape == (count, expected[0])
        assert all(each is None or each.shape == (count,) for each in (self.selection_bias, self.scales))
