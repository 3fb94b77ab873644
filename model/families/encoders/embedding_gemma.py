"""EmbeddingGemma: Gemma 3 attending both ways, with two Dense modules after pooling.

config.json calls it a Gemma 3, so that family's record takes what differs from here.
"""

from dataclasses import replace
from typing import Any

from octavo.model.families.layers import two_sided
from octavo.model.plan import Plan
from octavo.model.plan.ops import Linear
from octavo.model.weights.checkpoint import Checkpoint, Config

ARCHITECTURE = "gemma-embedding"
_NO_DENSE_MODULES = (
    "This file lacks EmbeddingGemma's Dense modules, so its vectors are not those of the published model. "
    "Convert it with --sentence-transformers-dense-modules."
)


def is_bidirectional(config: Config) -> bool:
    return config.flag("use_bidirectional_attention", False)


def fix_config(config: Config) -> dict[str, Any]:
    if not is_bidirectional(config):
        return {}
    return {"sliding_window": two_sided.from_width(config.size("sliding_window"))}


def read_gguf_settings(config: Config, keys: Config) -> dict[str, Any]:
    if config.text("gguf_architecture") != ARCHITECTURE:
        return {}
    return two_sided.read_gguf_settings(config, keys) | {"use_bidirectional_attention": True}


def write_gguf_settings(config: Config, plan: Plan) -> dict[str, Any]:
    if not is_bidirectional(config):
        return {}
    return two_sided.write_gguf_settings(config) | _dense_sizes(plan)


def note_missing_dense_modules(checkpoint: Checkpoint) -> Checkpoint:
    """Warns of a GGUF with no Dense modules, which llama.cpp's converter drops unless it is asked not to."""
    if checkpoint.config.text("gguf_architecture", "") != ARCHITECTURE or "dense_2.weight" in checkpoint:
        return checkpoint
    return replace(checkpoint, notes=[*checkpoint.notes, _NO_DENSE_MODULES])


def _dense_sizes(plan: Plan) -> dict[str, int]:
    """Gives the keys for the Dense modules, if they are as llama.cpp runs them: two matrices and no more."""
    match plan.embedding_head.ops if plan.embedding_head else ():
        case (Linear(bias=None) as up, Linear(bias=None) as down) if down.out.width == up.x.width:
            return {
                "dense_2_feat_in": up.x.width,
                "dense_2_feat_out": up.out.width,
                "dense_3_feat_in": down.x.width,
                "dense_3_feat_out": down.out.width,
            }
    return {}
