"""Ops that carry a state of a fixed size from each token of a sequence to the next."""

from dataclasses import dataclass

from octavo.model.plan.caches import StateCache
from octavo.model.plan.ops.op import Buffer, Cost, Op, Rows, WeightUse
from octavo.model.weights.tensor import Tensor


@dataclass(frozen=True)
class CausalConv(Op):
    """Convolves each column of `x` over the sequence's latest tokens, with zeros before its first.

    The state holds the inputs of the tokens that the next one still reaches.
    """

    x: Buffer
    weight: Tensor  # [width, taps]; the last tap multiplies the token itself
    bias: Tensor | None
    silu: bool  # whether SiLU follows

    input_fields = ("x",)
    weight_fields = {"weight": WeightUse.UNQUANTIZED, "bias": WeightUse.UNQUANTIZED}
    rows_independent = False
    cost = Cost()

    @property
    def taps(self) -> int:
        return self.weight.columns

    @property
    def caches(self) -> tuple[StateCache]:
        return (StateCache((self.taps - 1) * self.x.width),)

    def check_sizes(self) -> None:
        assert self.x.rows is self.out.rows is Rows.TOKENS and self.out.width == self.x.width
        assert self.weight.shape == (self.x.width, self.taps) and self.taps > 1
        assert self.bias is None or self.bias.shape == (self.x.width,)


@dataclass(frozen=True)
class GatedDeltaRule(Op):
    """The linear attention of Gated DeltaNet. Each value head has a state S of [key size, value size].

    For each token, q and k are scaled to unit length, and q also by 1 / sqrt(key size). Then

        S = S * exp(decay_rate * softplus(alpha + alpha_bias))
        S = S + outer(k, sigmoid(beta) * (v - k @ S))
        out = q @ S

    Value head j takes the q and k of key head j % key_heads, as in GGUF.
    """

    qkv: Buffer  # every key head's q, then every key head's k, then every value head's v
    alpha: Buffer  # [value heads]
    beta: Buffer  # [value heads]
    decay_rate: Tensor  # [value heads], none above zero
    alpha_bias: Tensor  # [value heads]
    key_heads: int
    key_size: int
    eps: float = 1e-6  # is added to the squared length of q and of k

    input_fields = ("qkv", "alpha", "beta")
    weight_fields = {"decay_rate": WeightUse.UNQUANTIZED, "alpha_bias": WeightUse.UNQUANTIZED}
    rows_independent = False

    @property
    def value_heads(self) -> int:
        return self.alpha.width

    @property
    def value_size(self) -> int:
        return self.out.width // self.value_heads

    @property
    def caches(self) -> tuple[StateCache]:
        return (StateCache(self.key_size * self.out.width),)

    @property
    def cost(self) -> Cost:
        return Cost(per_token=4 * self.key_size * self.out.width)

    def check_sizes(self) -> None:
        assert all(buffer.rows is Rows.TOKENS for buffer in (self.out, *self.inputs))
        assert self.qkv.width == 2 * self.key_heads * self.key_size + self.out.width
        assert self.decay_rate.shape == self.alpha_bias.shape == (self.beta.width,) == (self.value_heads,)
        assert self.out.width % self.value_heads == 0 and self.value_heads % self.key_heads == 0
