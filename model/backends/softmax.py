"""The passes over a whole row of logits that sampling needs. A back end may offer quicker ones."""

import numpy as np

from octavo.model.weights.types import Floats

BLOCK = 256  # tokens


class Softmax:
    def weigh(self, logits: Floats, peak: float, scale: float) -> Floats:
        """Overwrites the logits with weights, exp((logit - peak) * scale). Returns each block's sum."""
        logits -= peak
        logits *= scale
        return block_sums(np.exp(logits, out=logits))

    def mass_before(self, weights: Floats, token: int) -> float:
        """Of the tokens that are likelier, or as likely with a lower id."""
        weight = weights[token]
        ties = int(np.count_nonzero(weights[:token] == weight))
        return float((weights * (weights > weight)).sum()) + float(weight) * ties


def block_sums(weights: Floats) -> Floats:
    return np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
