"""The ops that pass rows between the ranks of a sharded model."""

from dataclasses import dataclass
from typing import TypeAlias

from octavo.model.plan.ops.op import Buffer, Cost, Op


@dataclass(frozen=True)
class _Communication(Op):
    """What the ops that pass rows between ranks declare alike."""

    weight_fields = {}
    caches = ()
    rows_independent = False  # the other ranks expect the same rows
    cost = Cost()


@dataclass(frozen=True)
class AllReduce(_Communication):
    """Sums every rank's `x`. It adds in the order of `ranks`, so the sum does not vary with the batch."""

    x: Buffer
    ranks: tuple[int, ...]

    input_fields = ("x",)


@dataclass(frozen=True)
class Send(_Communication):
    """Sends `x` to another rank. Its `out` is zeros, which nothing reads."""

    x: Buffer
    rank: int

    input_fields = ("x",)


@dataclass(frozen=True)
class Receive(_Communication):
    rank: int

    input_fields = ()


@dataclass(frozen=True)
class Gather(_Communication):
    """Joins this rank's `x` and what the other `ranks` send, side by side, each without its last column."""

    x: Buffer
    ranks: tuple[int, ...]  # this one first
    widths: tuple[int, ...]  # of what is kept

    input_fields = ("x",)


Collective: TypeAlias = AllReduce | Send | Receive | Gather  # only in a shard's plan
