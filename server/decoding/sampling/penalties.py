"""Lowers the logits of tokens that have occurred."""

import numpy as np

from octavo.model.weights.types import Floats
from octavo.server.decoding.sampling.params import SamplingParams


class _Tally:
    """Counts tokens in arrays that only grow, so a step costs no Python for each token seen."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, counts = np.unique(np.array(tokens, np.intp), return_counts=True)
        self.counts = counts.astype(np.float32)

    def add(self, token: int) -> None:
        if len(places := np.flatnonzero(self.tokens == token)):
            self.counts[places] += 1
        else:
            self.tokens, self.counts = np.append(self.tokens, token), np.append(self.counts, np.float32(1))


class Penalties:
    """Repetition counts the prompt too, as in transformers. Presence and frequency count only the reply."""

    def __init__(self, params: SamplingParams, prompt: list[int]) -> None:
        self._params = params
        self._anywhere = _Tally(prompt) if params.repetition_penalty != 1 else None
        self._in_reply = _Tally([]) if params.presence_penalty or params.frequency_penalty else None

    def apply(self, logits: Floats) -> None:
        params = self._params
        if self._anywhere:
            seen, factor = logits[self._anywhere.tokens], params.repetition_penalty
            logits[self._anywhere.tokens] = np.where(seen > 0, seen / factor, seen * factor)
        if self._in_reply:
            penalty = params.presence_penalty + params.frequency_penalty * self._in_reply.counts
            logits[self._in_reply.tokens] -= penalty

    def record(self, token: int) -> None:
        for tally in (self._anywhere, self._in_reply):
            if tally:
                tally.add(token)
