"""Cuts and draws from a distribution without sorting the vocabulary, which would take longer than a step.

`weights` are probabilities times a constant, such that the largest is 1.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.softmax import BLOCK, Softmax, block_sums
from octavo.model.weights.types import Floats
from octavo.server.decoding.sampling.params import SamplingParams

Tokens: TypeAlias = NDArray[np.intp]
Totals: TypeAlias = NDArray[np.float64]  # running sums

_FLOORS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 0.0)
_LEAST_P_BY_REJECTION = 0.5


def pick(
    logits: Floats, peak: float, params: SamplingParams, uniform: Callable[[], float], softmax: Softmax
) -> int:
    """Overwrites `logits`, whose largest is `peak`. `uniform` gives random numbers from 0 to 1."""
    sums, weights = softmax.weigh(logits, peak, 1 / min(params.temperature, 1e30)), logits
    only_top_p = not 0 < params.top_k < len(weights) and params.min_p == 0 and params.typical_p == 1
    if only_top_p and params.top_p >= _LEAST_P_BY_REJECTION:
        # Drawing again until a token is in the nucleus takes 1 / p tries, and needs no sorting.
        totals = sums.cumsum(dtype=np.float64)
        total = totals.item(-1)
        mass = params.top_p * total
        while True:
            token = draw(weights, totals, uniform())
            is_surely_in = params.top_p == 1 or total - weights.item(token) < mass
            if is_surely_in or softmax.mass_before(weights, token) < mass:
                return token
    kept = truncate(weights, params)
    weights = weights[kept]
    return int(kept[draw(weights, block_sums(weights).cumsum(dtype=np.float64), uniform())])


def truncate(weights: Floats, params: SamplingParams) -> Tokens:
    """The tokens that may be drawn, when some cut is asked for. The cuts come in transformers' order."""
    cuts: tuple[tuple[bool, Callable[[Floats], Tokens]], ...] = (
        (0 < params.top_k < len(weights), lambda w: _top_k(w, params.top_k)),
        (params.top_p < 1, lambda w: _top_p(w, params.top_p)),
        (params.min_p > 0, lambda w: np.flatnonzero(w >= params.min_p)),
        (params.typical_p < 1, lambda w: _typical(w, params.typical_p)),
    )
    kept = None
    for wanted, cut in cuts:
        if wanted:
            kept = cut(weights) if kept is None else kept[cut(weights[kept])]
    assert kept is not None
    return kept


def draw(weights: Floats, block_totals: Totals, uniform: float) -> int:
    """The index at which the running total passes `uniform` of the whole. It finds the block first."""
    block, rest = _locate(block_totals, uniform)
    within = weights[block * BLOCK : (block + 1) * BLOCK].cumsum(dtype=np.float64)
    return block * BLOCK + _locate(within, rest)[0]


def _top_k(weights: Floats, k: int) -> Tokens:
    """Likeliest first. There are fewer than `k` if the rest have no weight."""
    for head in _heads(weights):
        if len(head) >= k:
            break
    return _ranked(head, weights[head])[:k]


def _top_p(weights: Floats, p: float) -> Tokens:
    mass = p * float(weights.sum())
    for head in _heads(weights):
        if weights[head].sum() >= mass:
            break
    return _up_to(mass, _ranked(head, weights[head]), weights)


def _typical(weights: Floats, p: float) -> Tokens:
    """The tokens whose surprise is nearest to the expected surprise."""
    tokens = np.flatnonzero(weights)
    logs, total = np.log(weights[tokens]), float(weights.sum())
    distances = np.abs(logs - (logs * weights[tokens]).sum() / total)
    return _up_to(p * total, _ranked(tokens, distances)[::-1], weights)


def _up_to(mass: float, tokens: Tokens, weights: Floats) -> Tokens:
    return tokens[: weights[tokens].cumsum(dtype=np.float64).searchsorted(mass) + 1]


def _heads(weights: Floats) -> Iterator[Tokens]:
    """Ever larger sets of the likeliest tokens."""
    return (np.flatnonzero(weights > floor) for floor in _FLOORS)


def _ranked(tokens: Tokens, values: Floats) -> Tokens:
    """Largest first, and the lower id on a tie. One sort of packed keys is far quicker than an argsort."""
    bits = values.view(np.int32).astype(np.intp)  # positive floats sort as their bits do
    keys = tokens - (bits << 32)
    keys.sort()
    return keys & 0xFFFFFFFF


def _locate(totals: Totals, share: float) -> tuple[int, float]:
    """The index, never of a zero weight, and how far into its weight the share falls."""
    point = min(share, 1 - 1e-12) * totals.item(-1)
    index = int(totals.searchsorted(point, "right"))
    before = totals.item(index - 1) if index else 0
    return index, (point - before) / (totals.item(index) - before)
