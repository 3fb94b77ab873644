"""The frequencies of rotary position embeddings, under each way of stretching a context."""

import math

import numpy as np
from numpy.typing import NDArray

from octavo.model.errors import ModelError
from octavo.model.plan.ops import Rope
from octavo.model.weights.checkpoint import Checkpoint, Config


def read_rope(checkpoint: Checkpoint, head_size: int, section: str = "rope_parameters") -> Rope:
    config, longest = checkpoint.config.section(section), checkpoint.config.size("max_position_embeddings")
    turned = config.size("rotary_dim", int(head_size * config.number("partial_rotary_factor", 1.0)))
    if turned % 2 or not 0 < turned <= head_size:
        raise ModelError(
            config.source, f"damaged: RoPE cannot turn {turned} elements of a head of {head_size}"
        )
    base, magnitude = float(config.number("rope_theta", 10000.0)), 1.0
    frequencies = base ** (np.arange(0, turned, 2) / -turned)
    original = config.size("original_max_position_embeddings", longest)
    match config.text("rope_type", "default"):
        case "default":
            pass
        case "linear":
            frequencies /= config.number("factor", 1.0)
        case "llama3":
            frequencies *= _llama3_slowdown(frequencies, config)
        case "yarn" if base > 1:
            factor = yarn_factor(checkpoint.config, config)
            frequencies *= _yarn_slowdown(config, turned, base, original, factor)
            magnitude = config.number("attention_factor", _stated_yarn_magnitude(config, factor))
        case "longrope" if original > 1:
            # transformers switches when a sequence grows long, which would change keys that are cached.
            is_long = (checkpoint.context_limit or longest) > original
            frequencies /= _longrope_divisors(checkpoint, config, turned // 2)[is_long]
            stretch = max(1, config.number("factor", longest / original))
            magnitude = config.number(
                "attention_factor", math.sqrt(1 + math.log(stretch) / math.log(original))
            )
        case other:
            cause = f"unsupported RoPE type {other}; Octavo runs default, linear, llama3, yarn and longrope"
            raise ModelError(config.source, cause)
    if "rope_freqs.weight" in checkpoint:  # how GGUF stores llama3 scaling
        frequencies /= _divisors(checkpoint, "rope_freqs.weight", turned // 2)
    # GGUF states a factor on the magnitude, where transformers states the magnitude.
    return Rope(frequencies, magnitude * config.number("magnitude_factor", 1.0))


def _divisors(checkpoint: Checkpoint, name: str, pairs: int) -> list[float]:
    return Config(checkpoint.source, {name: checkpoint.tensor(name, pairs).values().tolist()}).numbers(
        name, pairs
    )


def _longrope_divisors(checkpoint: Checkpoint, config: Config, pairs: int) -> list[list[float]]:
    """For a short context, and for a long one."""
    if "short_factor" in config:
        return [config.numbers(f"{length}_factor", pairs) for length in ("short", "long")]
    return [_divisors(checkpoint, f"rope_factors_{length}.weight", pairs) for length in ("short", "long")]


def _yarn_slowdown(
    config: Config, turned: int, base: float, original: int, factor: float
) -> NDArray[np.float64]:
    """Like llama3's, but linear in the pair's number."""

    def pair_that_turns(times: float) -> float:
        return turned * math.log(original / (2 * math.pi * times)) / (2 * math.log(base))

    low, high = (
        pair_that_turns(config.number("beta_fast", 32)),
        pair_that_turns(config.number("beta_slow", 1)),
    )
    if config.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, turned - 1)
    return np.interp(np.arange(turned // 2), (low, max(high, low + 0.001)), (1.0, 1 / factor))


def yarn_factor(model: Config, rope: Config) -> float:
    """How many times the original context is stretched."""
    longest = model.size("max_position_embeddings")
    return rope.number("factor", longest / rope.size("original_max_position_embeddings", longest))


def yarn_magnitude(factor: float, mscale: float = 1) -> float:
    """What YaRN multiplies queries and keys by, unless a configuration says otherwise."""
    return 1 + 0.1 * math.log(max(factor, 1)) * mscale


def _stated_yarn_magnitude(config: Config, factor: float) -> float:
    mscale = config.optional_number("mscale")
    mscale_all_dim = config.optional_number("mscale_all_dim")
    if mscale and mscale_all_dim:
        return yarn_magnitude(factor, mscale) / yarn_magnitude(factor, mscale_all_dim)
    return yarn_magnitude(factor)


def _llama3_slowdown(frequencies: NDArray[np.float64], config: Config) -> NDArray[np.float64]:
    """Pairs that turn often in the original context keep their speed. Slow ones take the whole factor."""
    turns = frequencies * config.size("original_max_position_embeddings", 8192) / (2 * math.pi)
    bounds = config.number("low_freq_factor", 1.0), config.number("high_freq_factor", 4.0)
    return np.interp(turns, bounds, (1 / config.number("factor", 8.0), 1.0))
