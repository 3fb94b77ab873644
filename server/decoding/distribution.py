"""Cuts and draws from a distribution without sorting the vocabulary, which would take longer than a step.

`weights` are probabilities times a constant, such that the largest is 1.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.model.quant import Floats
from octavo.server.decoding.params import SamplingParams

Tokens: TypeAlias = NDArray[np.intp]

_FLOORS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 0.0)
_BLOCK = 256


def truncate(weights: Floats, params: SamplingParams) -> Tokens | None:
    """The tokens that may be drawn, or None for all. As in transformers: top_k, then top_p, then min_p."""
    kept = top_k(weights, params.top_k) if 0 < params.top_k < len(weights) else None
    if params.top_p < 1:
        kept = _top_p(weights, params.top_p) if kept is None else kept[_top_p(weights[kept], params.top_p)]
    if params.min_p > 0:
        kept = (
            np.flatnonzero(weights >= params.min_p) if kept is None else kept[weights[kept] >= params.min_p]
        )
    return kept


def draw(weights: Floats, uniform: float) -> int:
    """The index at which the running total passes `uniform` of the whole. It finds the block first."""
    block, rest = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), uniform)
    return block * _BLOCK + _locate(weights[block * _BLOCK :][:_BLOCK], rest)[0]


def top_k(weights: Floats, k: int) -> Tokens:
    """Likeliest first. There are fewer than `k` if the rest have no weight."""
    for head in _heads(weights):
        if len(head) >= k:
            break
    return _ranked(weights, head)[:k]


def _top_p(weights: Floats, p: float) -> Tokens:
    mass = p * float(weights.sum())
    for head in _heads(weights):
        if weights[head].sum() >= mass:
            break
    head = _ranked(weights, head)
    return head[: weights[head].cumsum(dtype=np.float64).searchsorted(mass) + 1]


def _heads(weights: Floats) -> Iterator[Tokens]:
    """Ever larger sets of the likeliest tokens."""
    return (np.flatnonzero(weights > floor) for floor in _FLOORS)


def _ranked(weights: Floats, tokens: Tokens) -> Tokens:
    """Likeliest first, and the lower id on a tie. One sort of packed keys is far quicker than an argsort."""
    bits = weights[tokens].view(np.int32).astype(np.intp)  # positive floats sort as their bits do
    keys = tokens - (bits << 32)
    keys.sort()
    return keys & 0xFFFFFFFF


def _locate(weights: Floats, share: float) -> tuple[int, float]:
    """The index, never of a zero weight, and how far into its weight the share falls."""
    totals = weights.cumsum(dtype=np.float64)
    point = min(share, 1 - 1e-12) * totals[-1]
    index = int(totals.searchsorted(point, side="right"))
    return index, float((point - (totals[index - 1] if index else 0)) / weights[index])
