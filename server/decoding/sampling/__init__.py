"""Sampling: picks a token from a row of logits.

`sampler` applies a request's `params` in order. It uses `penalties` for the repetition, presence and
frequency penalties, and `distribution` for temperature, top_k, top_p, min_p and typical_p.
"""
