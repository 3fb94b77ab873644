"""Sampling settings whose distributions transformers has worked out."""

import numpy as np

from tests.support.tiny import seeded

SETTINGS = {
    "plain": {},
    "cold": {"temperature": 0.5},
    "top_k": {"top_k": 7, "temperature": 2.0},
    "top_p": {"top_p": 0.9},
    "min_p": {"min_p": 0.05},
    "typical_p": {"typical_p": 0.5},
    "repetition": {"repetition_penalty": 1.7},
    "together": {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.1, "typical_p": 0.9},
}
PROMPT = [*range(0, 600, 3), 0, 3]


def logits():
    return seeded("logits").normal(0, 2.5, 600).astype(np.float32)
