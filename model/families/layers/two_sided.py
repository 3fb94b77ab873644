"""The settings of an encoder's sliding-window layers, which see as far on each side of a token.

Files state the window's whole width, of which a token sees half each way. A checkpoint's `sliding_window` is
the attention op's: how many keys a token sees on one side, its own among them.
"""

from typing import Any

from octavo.model.weights.checkpoint import Config


def from_width(width: int) -> int:
    return width // 2 + 1


def read_gguf_settings(config: Config, keys: Config) -> dict[str, Any]:
    width = config.optional_size("sliding_window")
    return {
        "sliding_window": from_width(width) if width else None,
        "local_rope_parameters": {"rope_theta": keys.values.get("rope.freq_base_swa")},
    }


def write_gguf_settings(config: Config) -> dict[str, Any]:
    window = config.optional_size("sliding_window")
    local_rope = config.section("local_rope_parameters")
    return {
        "attention.sliding_window": 2 * (window - 1) if window else None,
        "rope.freq_base_swa": float(local_rope.number("rope_theta", 10000.0)),
    }
