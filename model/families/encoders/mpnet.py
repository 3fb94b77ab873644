"""MPNet: RoBERTa with no token types, whose layers all add one bias by distance to their attention scores.

llama.cpp lacks it, so it has no GGUF.
"""

from dataclasses import replace

from octavo.model.families.encoders import bert, roberta
from octavo.model.families.family import Family
from octavo.model.families.layers.position_bias import bucketed
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint, Config

_BUCKETS = 32  # transformers sorts distances into this many, whatever the configuration says


def build(checkpoint: Checkpoint) -> Plan:
    table = checkpoint.tensor("attn_rel_b.weight", _BUCKETS, checkpoint.config.size("num_attention_heads"))
    return bert.build(checkpoint, has_token_types=False, position_bias=bucketed(table))


def _fix_config(config: Config) -> dict[str, int]:
    """Starts the positions after token 1, as transformers does whichever token pads."""
    padding = {"pad_token_id": 1}
    return padding | roberta.shorten_context(config.updated(padding))


FAMILIES = [
    Family(
        name="MPNet",
        model_type="mpnet",
        build=build,
        huggingface=replace(
            roberta.HUGGINGFACE,
            fix_config=_fix_config,
            ignored_tensors=(r"^lm_head\.", r"^(mpnet\.)?pooler\."),
            prefixes=("mpnet",),
            tensor_names={
                **roberta.HUGGINGFACE.tensor_names,
                "relative_attention_bias": "attn_rel_b",
                "attention.attn.q": "attn_q",
                "attention.attn.k": "attn_k",
                "attention.attn.v": "attn_v",
                "attention.attn.o": "attn_output",
                "attention.LayerNorm": "attn_output_norm",
            },
        ),
    )
]
