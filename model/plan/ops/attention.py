"""Attention, and the rotary position embedding that comes before it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from octavo.model.plan.caches import KvCache
from octavo.model.plan.kv_types import KvType
from octavo.model.plan.ops.op import Buffer, Cost, Op, Rows, WeightUse
from octavo.model.weights.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Rope:
    """The angles of a rotary position embedding (RoPE).

    Pair i of a head, its elements i and i + len(frequencies), is rotated by position * frequencies[i].
    """

    frequencies: NDArray[np.float64]
    magnitude: float = 1.0  # the pair is also scaled by this
    # In M-RoPE, a token has three positions (see `plan/images.py`), and this says which one turns each pair.
    axes: tuple[int, ...] | None = None

    def table(self, positions: NDArray[np.integer]) -> NDArray[np.float32]:
        """Returns the cosines and then the sines: [tokens, 2, pairs]. M-RoPE takes [tokens, 3] positions."""
        angles = (positions[:, self.axes] if self.axes else positions[:, None]) * self.frequencies
        cos = self.magnitude * np.cos(angles)
        sin = self.magnitude * np.sin(angles)
        return np.stack([cos, sin], axis=1, dtype=np.float32)


@dataclass(frozen=True)
class Rotary(Op):
    """Applies RoPE to each head of `x`."""

    x: Buffer
    head_size: int
    rope: Rope

    input_fields = ("x",)
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()

    def check_sizes(self) -> None:
        assert self.x.width % self.head_size == 0
        assert 2 * len(self.rope.frequencies) <= self.head_size


@dataclass(frozen=True)
class Attention(Op):
    """Stores k and v in this op's own KV pages, then attends over each row's sequence."""

    q: Buffer
    k: Buffer
    v: Buffer
    head_size: int
    scale: float
    window: int | None = None  # a sliding window: a query sees this many keys at most, its own among them
    cap: float | None = None  # soft-capping: a score becomes cap * tanh(score / cap)
    causal: bool = True  # if not, a query also sees its chunk's later keys, as far as a window reaches back
    kv_type: KvType = "f16"
    sinks: Tensor | None = None  # [heads]: a score that joins each softmax, and has no value
    # [heads, 2 * reach + 1]: added to a score, by how far the key lies after the query, from -reach to reach.
    # A key that is further off takes the first or the last.
    position_bias: Tensor | None = None
    whole_images: bool = False  # whether a causal query within an image also sees that image's later keys

    input_fields = ("q", "k", "v")
    weight_fields = {"sinks": WeightUse.UNQUANTIZED, "position_bias": WeightUse.UNQUANTIZED}
    rows_independent = False

    @property
    def caches(self) -> tuple[KvCache]:
        return (KvCache(self.kv_heads, self.head_size, self.kv_type, self.window),)

    @property
    def cost(self) -> Cost:
        return Cost(per_key=2 * self.q.width)  # each head scores the key, and then adds the value

    @property
    def heads(self) -> int:
        return self.q.width // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_size

    def check_sizes(self) -> None:
        assert self.q.rows is self.k.rows is self.v.rows is Rows.TOKENS
        assert self.k.width == self.v.width and self.k.width % self.head_size == 0
        assert self.q.width % self.k.width == 0
        assert self.sinks is None or self.sinks.shape == (self.heads,)
        if self.position_bias is not None:
            assert self.position_bias.shape[:-1] == (self.heads,) and self.position_bias.columns % 2


@dataclass(frozen=True)
class SharedAttention(Op):
    """Attends over the pages of an earlier `Attention`, with that op's heads and options but other queries.

    It stores nothing, so it need not run on a token whose output nobody wants.
    """

    q: Buffer
    source: str  # the name of the `Attention`'s output, which passes keep as they rewrite ops

    input_fields = ("q",)
    weight_fields = {}
    caches = ()
    rows_independent = True

    @property
    def shared_caches(self) -> tuple[str]:
        return (self.source,)

    @property
    def cost(self) -> Cost:
        return Cost(per_key=2 * self.q.width)
