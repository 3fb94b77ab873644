"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts. GGUF calls both Llama.

Ministral 3 has YaRN, and also scales the queries that lie beyond its original context.
"""

import math
from functools import partial
from typing import Any

from octavo.model.families.decoders import llama
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.rope import yarn_magnitude
from octavo.model.plan import Plan
from octavo.model.plan.builder import PlanBuilder
from octavo.model.weights.checkpoint import Checkpoint, Config

_BETA_KEY = "attention.temperature_scale"
_MSCALE_KEY = "rope.scaling.yarn_log_multiplier"


def build_ministral3(checkpoint: Checkpoint) -> Plan:
    rope = checkpoint.config.section("rope_parameters")
    beta = rope.optional_number("llama_4_scaling_beta")
    if not beta:  # as in the GGUF of a Mistral Small 3.1, which has this architecture too
        return llama.build(checkpoint)
    period = rope.size("original_max_position_embeddings")
    return llama.build(
        checkpoint, adjust_queries=partial(PlanBuilder.scale_by_position, beta=beta, period=period)
    )


def _read_settings(config: Config, keys: Config) -> dict[str, Any]:
    """Reads the queries' scale, and the divisor of YaRN's magnitude. llama.cpp takes `mscale` to be 1."""
    stated = {
        "llama_4_scaling_beta": keys.optional_number(_BETA_KEY),
        "mscale": 1.0,
        "mscale_all_dim": keys.optional_number(_MSCALE_KEY),
    }
    return {"rope_parameters": config.section("rope_parameters").updated(stated).values}


def _write_settings(config: Config, plan: Plan) -> dict[str, Any]:
    """Writes those two, and a factor for any part of the magnitude that the divisor does not give."""
    rope = config.section("rope_parameters")
    keys: dict[str, Any] = {_BETA_KEY: float(rope.optional_number("llama_4_scaling_beta") or 0) or None}
    if rope.text("rope_type", "default") == "yarn" and (mscale := rope.optional_number("mscale_all_dim")):
        rest = rope.number("magnitude_factor") * yarn_magnitude(rope.number("factor"), mscale)
        keys[_MSCALE_KEY] = float(mscale)
        keys["rope.scaling.attn_factor"] = None if math.isclose(rest, 1) else rest
    return keys


_MINISTRAL3_DEFAULTS = {
    "vocab_size": 131072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}

FAMILIES = [
    Family(
        name="Mistral",
        model_type="mistral",
        build=llama.build,
        huggingface=HuggingFaceSpec(wrappers=("mistral3",), defaults={"sliding_window": 4096}),
        gguf=llama.GGUF,
    ),
    Family(
        name="Mixtral",
        model_type="mixtral",
        build=llama.build,
        huggingface=HuggingFaceSpec(
            defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5},
            tensor_names={
                "block_sparse_moe.gate": "ffn_gate_inp",
                "block_sparse_moe.experts.*.w1": "ffn_gate",
                "block_sparse_moe.experts.*.w2": "ffn_down",
                "block_sparse_moe.experts.*.w3": "ffn_up",
            },
        ),
        gguf=llama.GGUF,
    ),
    Family(
        name="Ministral 3",
        model_type="ministral3",
        build=build_ministral3,
        huggingface=HuggingFaceSpec(wrappers=("mistral3",), defaults=_MINISTRAL3_DEFAULTS),
        gguf=GgufSpec(
            architecture="mistral3",
            interleaves_rope=True,
            read_settings=_read_settings,
            write_settings=_write_settings,
        ),
    ),
]
