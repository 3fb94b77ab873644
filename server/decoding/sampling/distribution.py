"""Random sampling with temperature, top_k, top_p (nucleus sampling), min_p and typical_p.

It avoids sorting the vocabulary, which would take longer than a step of the model.

Throughout, `probs` are not normalized: they are probabilities times a constant, such that the largest is 1.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.sampling import Softmax, block_sums, draw
from octavo.model.weights.types import Floats
from octavo.server.decoding.sampling.params import SamplingParams

Indices: TypeAlias = NDArray[np.intp]

_CANDIDATE_THRESHOLDS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 0.0)
_MIN_TOP_P_FOR_REJECTION = 0.5


def sample_token(
    logits: Floats, max_logit: float, params: SamplingParams, uniform: Callable[[], float], softmax: Softmax
) -> int:
    """Samples a token at the request's temperature, and within its top_k, top_p, min_p and typical_p.

    It overwrites `logits`. `uniform` gives random numbers from 0 to 1.
    """
    scale = 1 / min(params.temperature, 1e30)
    only_top_p = not 0 < params.top_k < len(logits) and params.min_p == 0 and params.typical_p == 1
    if only_top_p and params.top_p >= _MIN_TOP_P_FOR_REJECTION:
        return softmax.sample(logits, max_logit, scale, params.top_p, uniform)
    softmax.exponentiate(logits, max_logit, scale)
    probs = logits  # the softmax was in place
    kept = _apply_filters(probs, params)
    probs = probs[kept]
    return int(kept[draw(probs, block_sums(probs).cumsum(dtype=np.float64), uniform())])


def _apply_filters(probs: Floats, params: SamplingParams) -> Indices:
    """Returns the tokens that pass the request's filters, of which at least one must be on.

    The filters run in transformers' order, each on what the one before has kept.
    """
    filters: tuple[tuple[bool, Callable[[Floats], Indices]], ...] = (
        (0 < params.top_k < len(probs), lambda remaining: _top_k(remaining, params.top_k)),
        (params.top_p < 1, lambda remaining: _top_p(remaining, params.top_p)),
        (params.min_p > 0, lambda remaining: _min_p(remaining, params.min_p)),
        (params.typical_p < 1, lambda remaining: _typical_p(remaining, params.typical_p)),
    )
    kept = None
    for is_on, select in filters:
        if is_on:
            kept = select(probs) if kept is None else kept[select(probs[kept])]
    assert kept is not None
    return kept


def _top_k(probs: Floats, k: int) -> Indices:
    """Keeps the `k` likeliest tokens, likeliest first. There are fewer if the rest have no probability."""
    for candidates in _candidate_sets(probs):
        if len(candidates) >= k:
            break
    return _sort_descending(candidates, probs[candidates])[:k]


def _top_p(probs: Floats, p: float) -> Indices:
    """Keeps the nucleus: the fewest of the likeliest tokens whose probabilities add up to `p`."""
    mass = p * float(probs.sum())
    for candidates in _candidate_sets(probs):
        if probs[candidates].sum() >= mass:
            break
    return _prefix_with_mass(_sort_descending(candidates, probs[candidates]), probs, mass)


def _min_p(probs: Floats, p: float) -> Indices:
    """Keeps the tokens that are at least `p` times as likely as the likeliest."""
    return np.flatnonzero(probs >= p)


def _typical_p(probs: Floats, p: float) -> Indices:
    """Keeps the tokens whose surprisal is nearest to the entropy, until their probabilities add up to `p`."""
    tokens = np.flatnonzero(probs)
    log_probs = np.log(probs[tokens])
    total = float(probs.sum())
    distances = np.abs(log_probs - (log_probs * probs[tokens]).sum() / total)
    nearest_first = _sort_descending(tokens, distances)[::-1]
    return _prefix_with_mass(nearest_first, probs, p * total)


def _prefix_with_mass(tokens: Indices, probs: Floats, mass: float) -> Indices:
    """Returns the shortest prefix of `tokens` whose probabilities add up to `mass`."""
    return tokens[: probs[tokens].cumsum(dtype=np.float64).searchsorted(mass) + 1]


def _candidate_sets(probs: Floats) -> Iterator[Indices]:
    """Yields ever larger sets of the likeliest tokens, so that a filter sorts only the first that will do."""
    return (np.flatnonzero(probs > threshold) for threshold in _CANDIDATE_THRESHOLDS)


def _sort_descending(tokens: Indices, values: Floats) -> Indices:
    """Sorts tokens by their values, which must not be negative: largest first, and the lower id on a tie.

    It packs each value and its token into one integer, since sorting those is far quicker than an argsort.
    """
    bits = values.view(np.int32).astype(np.intp)  # positive floats sort as their bits do
    keys = tokens - (bits << 32)
    keys.sort()
    return keys & 0xFFFFFFFF
