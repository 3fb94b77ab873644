"""Sampling settings whose distributions transformers has worked out."""

import numpy as np

from tests.support.tiny import seeded

SETTINGS = {
    "plain": {},
    "cold": {"temperature": 0.5},
    "top_k": {"top_k": 7, "temperature": 2.0},
    "top_p": {"top_p": 0.9},
    "min_p": {"min_p": 0.05},
    "together": {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
}


def logits():
    return seeded("logits").normal(0, 2.5, 600).astype(np.float32)
