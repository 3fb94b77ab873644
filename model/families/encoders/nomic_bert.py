"""nomic-bert: BERT with RoPE in place of a table of positions, and with a gated MLP."""

from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families.encoders import bert
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import attention_sizes
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint, Config

_TRAINED_POSITIONS = 2048
_GATES = {"swiglu": "silu", "geglu": "gelu"}
# The authors' own code has these switches, and transformers and llama.cpp have none of them.
_OTHER_DESIGNS = (
    "causal",
    "moe_every_n_layers",
    "parallel_block",
    "prenorm",
    "rotary_emb_interleaved",
    "rotary_emb_scale_base",
    "use_rms_norm",
)


def build(checkpoint: Checkpoint) -> Plan:
    rope = read_rope(checkpoint, attention_sizes(checkpoint.config).head_size)
    return bert.build(checkpoint, rope=rope, gated=True)


def _fix_config(config: Config) -> dict[str, Any]:
    """Reads the settings of the authors' own code, which the published checkpoints state."""
    if switch := next((key for key in _OTHER_DESIGNS if config.values.get(key)), None):
        raise ModelError(config.source, f"unsupported: a nomic-bert with {switch}")
    changes: dict[str, Any] = {}
    if "activation_function" in config:
        function = config.text("activation_function")
        if function not in _GATES:
            raise ModelError(config.source, f"unsupported activation {function}")
        changes["hidden_act"] = _GATES[function]
    # n_positions may promise more, by a RoPE that changes with the length of the text. It is the plain one
    # up to the trained length, so the context ends there.
    context = config.size("max_position_embeddings", config.size("n_positions", _TRAINED_POSITIONS))
    if "n_positions" in config:
        context = min(context, config.size("max_trained_positions", _TRAINED_POSITIONS))
    rope = config.section("rope_parameters")
    rope = rope.updated({"rope_theta": rope.number("rope_theta", 1000.0)})
    if rope.text("rope_type") == "dynamic":
        rope = rope.updated({"rope_type": "default", "factor": None})
    return changes | {"max_position_embeddings": context, "rope_parameters": rope.values}


FAMILIES = [
    Family(
        name="nomic-bert",
        model_type="nomic_bert",
        build=build,
        huggingface=HuggingFaceSpec(
            classifies=True,
            spellings={
                "n_embd": "hidden_size",
                "n_inner": "intermediate_size",
                "n_head": "num_attention_heads",
                "n_layer": "num_hidden_layers",
                "layer_norm_epsilon": "layer_norm_eps",
                "rotary_emb_base": "rope_theta",
                "rotary_emb_fraction": "partial_rotary_factor",
            },
            defaults={"hidden_act": "silu"},
            fix_config=_fix_config,
            ignored_tensors=(r"^cls\.predictions\.",),  # the head for pretraining
            prefixes=("bert", "nomic_bert"),
            tensor_names={
                **bert.TENSOR_NAMES,
                "pooler.dense": "cls",
                "classifier": "cls.output",
                # As published.
                "emb_ln": "token_embd_norm",
                "attn.Wqkv": "attn_qkv",
                "attn.out_proj": "attn_output",
                "norm1": "attn_output_norm",
                "mlp.fc11": "ffn_up",
                "mlp.fc12": "ffn_gate",
                "mlp.fc2": "ffn_down",
                "norm2": "layer_output_norm",
                # As transformers names them.
                "post_attention_layernorm": "attn_output_norm",
                "post_mlp_layernorm": "layer_output_norm",
            },
        ),
        gguf=GgufSpec(
            architecture="nomic-bert",
            read_settings=lambda config, keys: {"hidden_act": "silu"},
            unwritable_tensors=(r"^cls\.",),
        ),
    )
]
