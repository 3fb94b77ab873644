"""The passes over a whole row of logits that sampling needs. A back end may offer quicker ones."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.model.weights.types import Floats

BLOCK = 256  # tokens whose weights are summed together
LARGEST_FRACTION = 1 - 1e-12  # of a total, so that a rounded product stays below the total

CumulativeSums: TypeAlias = NDArray[np.float64]


class Softmax:
    def exponentiate(self, logits: Floats, peak: float, scale: float) -> Floats:
        """Overwrites the logits with unnormalized probabilities, and returns each block's sum of them.

        These weights are exp((logit - peak) * scale), where `peak` is the largest logit.
        """
        logits -= peak
        logits *= scale
        return block_sums(np.exp(logits, out=logits))

    def mass_before(self, weights: Floats, token: int) -> float:
        """Sums the weights of the tokens that are likelier than `token`, or as likely with a lower id."""
        weight = weights[token]
        ties = int(np.count_nonzero(weights[:token] == weight))
        return float((weights * (weights > weight)).sum()) + float(weight) * ties

    def sample(
        self, logits: Floats, peak: float, scale: float, top_p: float, uniform: Callable[[], float]
    ) -> int:
        """Exponentiates the logits, and draws tokens until one is in the nucleus.

        This rejection sampling takes 1 / top_p tries, and no sorting. `uniform` gives numbers from 0 to 1.
        """
        block_cumsums = self.exponentiate(logits, peak, scale).cumsum(dtype=np.float64)
        total = block_cumsums.item(-1)
        nucleus_mass = top_p * total
        while True:
            token = draw(logits, block_cumsums, uniform())
            is_surely_in_nucleus = top_p == 1 or total - logits.item(token) < nucleus_mass
            if is_surely_in_nucleus or self.mass_before(logits, token) < nucleus_mass:
                return token


def block_sums(weights: Floats) -> Floats:
    return np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))


def draw(probs: Floats, block_cumsums: CumulativeSums, uniform: float) -> int:
    """Draws an index by inverse transform: where the cumulative sum passes the fraction `uniform` of all.

    It finds the block first, from the cumulative sums of whole blocks, and then sums only within that one.
    """
    block, fraction = _search_cumsums(block_cumsums, uniform)
    cumsums = probs[block * BLOCK : (block + 1) * BLOCK].cumsum(dtype=np.float64)
    offset, _ = _search_cumsums(cumsums, fraction)
    return block * BLOCK + offset


def _search_cumsums(cumsums: CumulativeSums, fraction: float) -> tuple[int, float]:
    """Finds the entry in which a fraction of the total falls, and how far into that entry, from 0 to 1.

    It never picks an entry whose probability is zero.
    """
    target = min(fraction, LARGEST_FRACTION) * cumsums.item(-1)
    index = int(cumsums.searchsorted(target, "right"))
    before = cumsums.item(index - 1) if index else 0
    return index, (target - before) / (cumsums.item(index) - before)
