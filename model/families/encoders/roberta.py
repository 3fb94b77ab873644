"""RoBERTa and XLM-RoBERTa: BERT with positions that start after the padding token's id.

Like llama.cpp's converter, the reader cuts off the positions before that, and what is left is a BERT.
"""

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families.encoders import bert
from octavo.model.families.family import Family, HuggingFaceSpec
from octavo.model.weights.checkpoint import Config
from octavo.model.weights.tensor import Tensor


def _position_offset(config: Config) -> int:
    """Gives the row of the saved position table that a text's first token takes."""
    padding = config.values["pad_token_id"]
    if type(padding) is not int or padding < 0:
        raise ModelError(config.source, f"damaged: pad_token_id must be a token's id, not {padding!r:.60}")
    return padding + 1


def shorten_context(config: Config) -> dict[str, int]:
    """Leaves out of the context the positions that no token takes."""
    context = config.size("max_position_embeddings") - _position_offset(config)
    if context < 1:
        raise ModelError(config.source, "damaged: max_position_embeddings has no position after pad_token_id")
    return {"max_position_embeddings": context}


def _cut_positions(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    table = tensors.get("position_embd.weight")
    if table is None:
        return tensors  # the builder reports it
    return tensors | {"position_embd.weight": table.select(np.arange(_position_offset(config), table.rows))}


HUGGINGFACE = HuggingFaceSpec(
    classifies=True,
    defaults={"pad_token_id": 1},
    fix_config=shorten_context,
    # The head for pretraining, and the pooler. A classifier has a dense layer of its own, but may save both.
    ignored_tensors=(r"^lm_head\.", r"^(roberta\.)?pooler\."),
    prefixes=("roberta",),
    tensor_names=bert.TENSOR_NAMES | {"classifier.dense": "cls", "classifier.out_proj": "cls.output"},
    fix_tensors=_cut_positions,
)

FAMILIES = [
    Family(name=name, model_type=model_type, build=bert.build, huggingface=HUGGINGFACE, gguf=bert.GGUF)
    for name, model_type in (("RoBERTa", "roberta"), ("XLM-RoBERTa", "xlm-roberta"))
]
