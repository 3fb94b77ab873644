"""The frequencies of rotary position embeddings, under each way of stretching a context."""

import math

import numpy as np
from numpy.typing import NDArray

from octavo.model.errors import ModelError
from octavo.model.plan.images import TIME
from octavo.model.plan.ops import Rope
from octavo.model.weights.checkpoint import Checkpoint, Config


def read_rope(
    checkpoint: Checkpoint,
    head_size: int,
    section: str = "rope_parameters",
    *,
    stored_divisors: bool = True,
    mrope_section: list[int] | None = None,
) -> Rope:
    """Computes the RoPE that a section of the checkpoint's configuration describes.

    `stored_divisors` says whether a GGUF's `rope_freqs` applies. Some are for the full layers only.
    `mrope_section` is given by a family with M-RoPE, as that setting's default.
    """
    config = checkpoint.config.section(section)
    context = checkpoint.config.size("max_position_embeddings")
    rotary_dim = config.size("rotary_dim", int(head_size * config.number("partial_rotary_factor", 1.0)))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_size:
        cause = f"damaged: RoPE cannot turn {rotary_dim} elements of a head of {head_size}"
        raise ModelError(config.source, cause)
    base = float(config.number("rope_theta", 10000.0))
    frequencies = base ** (np.arange(0, rotary_dim, 2) / -rotary_dim)
    magnitude = 1.0
    original_context = config.size("original_max_position_embeddings", context)
    match config.text("rope_type", "default"):
        case "default":
            pass
        case "linear":
            frequencies /= config.number("factor", 1.0)
        case "proportional":  # the pairs span the whole head, and only the first of them turn
            frequencies = base ** (np.arange(0, head_size - 1, 2) / -head_size) / config.number("factor", 1.0)
            frequencies[rotary_dim // 2 :] = 0
        case "llama3":
            frequencies *= _llama3_scales(frequencies, config)
        case "yarn" if base > 1:
            factor = yarn_factor(checkpoint.config, config)
            frequencies *= _yarn_scales(config, rotary_dim, base, original_context, factor)
            magnitude = config.number("attention_factor", _stated_yarn_magnitude(config, factor))
        case "longrope" if original_context > 1:
            short, long = _longrope_divisors(checkpoint, config, rotary_dim // 2)
            # transformers switches when a sequence grows long, which would change keys that are cached.
            frequencies /= long if (checkpoint.context_limit or context) > original_context else short
            factor = max(1, config.number("factor", context / original_context))
            usual_magnitude = math.sqrt(1 + math.log(factor) / math.log(original_context))
            magnitude = config.number("attention_factor", usual_magnitude)
        case other:
            known = "default, linear, llama3, yarn, longrope and proportional"
            raise ModelError(config.source, f"unsupported RoPE type {other}; Octavo runs {known}")
    if stored_divisors and "rope_freqs.weight" in checkpoint:  # how GGUF stores llama3 and proportional
        frequencies /= _stored_divisors(checkpoint, "rope_freqs.weight", len(frequencies))
    # GGUF states a factor on the magnitude, where transformers states the magnitude.
    magnitude *= config.number("magnitude_factor", 1.0)
    if mrope_section is None or not checkpoint.image_stages:  # in text, the three positions are one
        return Rope(frequencies, magnitude)
    return Rope(frequencies, magnitude, _interleaved_axes(config, mrope_section, len(frequencies)))


def _interleaved_axes(config: Config, default: list[int], pairs: int) -> tuple[int, ...]:
    """Deals the pairs out to time, row and column in turn. Time takes those past the others' sections."""
    sections = config.items("mrope_section", int, default)
    if len(sections) < 3:
        raise ModelError(config.source, f"damaged: mrope_section must have three sizes, not {sections}")
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else TIME for pair in range(pairs))


def _stored_divisors(checkpoint: Checkpoint, name: str, pairs: int) -> list[float]:
    """Reads a divisor for each pair from a tensor, and checks them as it would a setting."""
    divisors = checkpoint.tensor(name, pairs).values().tolist()
    return Config(checkpoint.source, {name: divisors}).numbers(name, pairs)


def _longrope_divisors(checkpoint: Checkpoint, config: Config, pairs: int) -> list[list[float]]:
    """Reads the divisors for a short context, and those for a long one."""
    lengths = ("short", "long")
    if "short_factor" in config:
        return [config.numbers(f"{length}_factor", pairs) for length in lengths]
    return [_stored_divisors(checkpoint, f"rope_factors_{length}.weight", pairs) for length in lengths]


def _yarn_scales(
    config: Config, rotary_dim: int, base: float, original_context: int, factor: float
) -> NDArray[np.float64]:
    """Computes the factor on each pair's frequency. It is like llama3's, but linear in the pair's number."""

    def correction_dim(rotations: float) -> float:
        """Finds the pair that turns so many times in the original context."""
        return rotary_dim * math.log(original_context / (2 * math.pi * rotations)) / (2 * math.log(base))

    low = correction_dim(config.number("beta_fast", 32))
    high = correction_dim(config.number("beta_slow", 1))
    if config.flag("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rotary_dim - 1)
    return np.interp(np.arange(rotary_dim // 2), (low, max(high, low + 0.001)), (1.0, 1 / factor))


def yarn_factor(model: Config, rope: Config) -> float:
    """Gives how many times the original context is stretched."""
    context = model.size("max_position_embeddings")
    return rope.number("factor", context / rope.size("original_max_position_embeddings", context))


def yarn_magnitude(factor: float, mscale: float = 1) -> float:
    """Gives what YaRN multiplies queries and keys by, unless a configuration says otherwise."""
    return 1 + 0.1 * math.log(max(factor, 1)) * mscale


def _stated_yarn_magnitude(config: Config, factor: float) -> float:
    mscale = config.optional_number("mscale")
    mscale_all_dim = config.optional_number("mscale_all_dim")
    if mscale and mscale_all_dim:
        return yarn_magnitude(factor, mscale) / yarn_magnitude(factor, mscale_all_dim)
    return yarn_magnitude(factor)


def _llama3_scales(frequencies: NDArray[np.float64], config: Config) -> NDArray[np.float64]:
    """Computes the factor on each pair's frequency.

    Pairs that turn often in the original context keep their speed, and slow ones take the whole factor.
    """
    rotations = frequencies * config.size("original_max_position_embeddings", 8192) / (2 * math.pi)
    bounds = config.number("low_freq_factor", 1.0), config.number("high_freq_factor", 4.0)
    return np.interp(rotations, bounds, (1 / config.number("factor", 8.0), 1.0))
