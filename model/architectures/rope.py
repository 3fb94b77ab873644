"""The frequencies of rotary position embeddings, under each way of stretching a context."""

import math

import numpy as np
from numpy.typing import NDArray

from octavo.model.checkpoint import Checkpoint, Config
from octavo.model.errors import ModelError
from octavo.model.plan import Rope


def read_rope(checkpoint: Checkpoint, head_size: int) -> Rope:
    config = checkpoint.config.section("rope_parameters")
    turned = config.size("rotary_dim", int(head_size * config.number("partial_rotary_factor", 1.0)))
    if turned % 2 or not 0 < turned <= head_size:
        raise ModelError(
            config.source, f"damaged: RoPE cannot turn {turned} elements of a head of {head_size}"
        )
    frequencies = float(config.number("rope_theta", 10000.0)) ** (np.arange(0, turned, 2) / -turned)
    match config.text("rope_type", "default"):
        case "default":
            pass
        case "linear":
            frequencies /= config.number("factor", 1.0)
        case "llama3":
            frequencies *= _llama3_slowdown(frequencies, config)
        case other:
            raise ModelError(config.source, f"unsupported RoPE type {other}; use default, linear or llama3")
    if divisors := checkpoint.optional("rope_freqs.weight", turned // 2):  # how GGUF stores llama3 scaling
        frequencies /= divisors.values()
    return Rope(frequencies)


def _llama3_slowdown(frequencies: NDArray[np.float64], config: Config) -> NDArray[np.float64]:
    """Pairs that turn often in the original context keep their speed. Slow ones take the whole factor."""
    turns = frequencies * config.size("original_max_position_embeddings", 8192) / (2 * math.pi)
    bounds = config.number("low_freq_factor", 1.0), config.number("high_freq_factor", 4.0)
    return np.interp(turns, bounds, (1 / config.number("factor", 8.0), 1.0))
