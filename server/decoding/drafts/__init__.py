"""Speculative decoding: `ngram` looks drafts up, and `payoff` says how long a draft model's should be."""
