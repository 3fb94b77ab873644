"""The passes over a whole row of logits that sampling needs. A back end may offer quicker ones."""

import numpy as np

from octavo.model.weights.types import Floats

BLOCK = 256  # tokens whose weights are summed together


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


def block_sums(weights: Floats) -> Floats:
    return np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
