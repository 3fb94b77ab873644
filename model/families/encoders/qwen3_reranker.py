"""Qwen3-Reranker: a Qwen3 that judges a document by whether it would answer a fixed prompt with yes or no.

A checkpoint becomes what llama.cpp's converter makes of it. The two words' rows of the LM head are a
classifier, and the prompt is a template named "rerank". The LM head stays, for clients that score by
log-probabilities. The converter may have dropped it, so its GGUF makes no text.
"""

from dataclasses import replace

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.plan import Plan
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.head import Head
from octavo.model.tokenizer.vocabulary import PieceTable
from octavo.model.weights.checkpoint import YES_AND_NO, Checkpoint, Config
from octavo.model.weights.tensor import Tensor

_TASK = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
_PROMPT = (
    f'<|im_start|>system\n{_TASK} Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n"
    "<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_NAME = "qwen3-reranker"
_CLASSIFIER = "cls.output.weight"
_HAS_LM_HEAD = "has_lm_head"  # a GGUF key of Octavo's own


def fix_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Gives a reranker its classifier and its prompt. Any other Qwen3 is left as it is."""
    if not _is_reranker(checkpoint):
        if _CLASSIFIER in checkpoint:
            cause = "unsupported: of the decoders that score texts, Octavo knows only Qwen3-Reranker's prompt"
            raise ModelError(checkpoint.source, cause)
        return checkpoint
    tensors = dict(checkpoint.tensors)
    config = checkpoint.config
    if _CLASSIFIER not in tensors:
        tensors[_CLASSIFIER] = _rows_of_yes_and_no(checkpoint)
    elif "gguf_architecture" in config:
        config = config.updated({"tie_word_embeddings": config.flag(_HAS_LM_HEAD, False)})
    templates = {"rerank": _PROMPT, **checkpoint.vocabulary.chat_templates}
    return replace(
        checkpoint,
        config=config,
        tensors=tensors,
        vocabulary=replace(checkpoint.vocabulary, chat_templates=templates),
        readout=replace(checkpoint.readout, labels=YES_AND_NO),
    )


def read_settings(config: Config, keys: Config) -> dict[str, bool]:
    return {_HAS_LM_HEAD: True} if keys.flag(_HAS_LM_HEAD, False) else {}


def write_settings(config: Config, plan: Plan) -> dict[str, bool]:
    return {_HAS_LM_HEAD: True} if plan.label_head and plan.generates else {}


def with_score(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """Adds a reranker's one logit, the log-odds of yes. Its sigmoid is the softmax over the two words."""
    if _CLASSIFIER not in checkpoint:
        return plan
    yes, no = checkpoint.tensor(_CLASSIFIER, len(YES_AND_NO), plan.hidden.width).values()
    ops = PlanBuilder()
    ops.linear(plan.hidden, Tensor.from_array(_CLASSIFIER, (yes - no)[None]))
    return replace(plan, label_head=Head(plan.hidden, ops.finish(1).ops, "last"))


def _is_reranker(checkpoint: Checkpoint) -> bool:
    """Tells a reranker by the converter's labels, its chat template or its name, since no setting says so.

    Anyone may choose that name, so it counts only for a model that can answer yes or no.
    """
    if "gguf_architecture" in checkpoint.config and _CLASSIFIER in checkpoint:
        return checkpoint.readout.labels == YES_AND_NO
    path = checkpoint.source.absolute()
    if path.parent.name == "snapshots":  # in the hub's cache
        path = path.parent.parent
    names = (path.name, checkpoint.config.text("_name_or_path", ""))
    template = checkpoint.vocabulary.chat_templates.get("default", "")
    if _TASK in template:
        return True
    is_named = any(_NAME in name.lower() for name in names)
    return is_named and _lm_head_name(checkpoint) in checkpoint and None not in _yes_and_no(checkpoint)


def _lm_head_name(checkpoint: Checkpoint) -> str:
    is_tied = "output.weight" not in checkpoint and checkpoint.config.flag("tie_word_embeddings", True)
    return "token_embd.weight" if is_tied else "output.weight"


def _yes_and_no(checkpoint: Checkpoint) -> list[int | None]:
    """Finds the two words' tokens."""
    definition = checkpoint.vocabulary.definition
    if isinstance(definition, PieceTable):
        ids = {piece: token for token, piece in enumerate(definition.pieces)}
    else:
        ids = dict(Config(checkpoint.vocabulary.source, definition).section("model").section("vocab").values)
    return [ids.get(word) for word in YES_AND_NO]


def _rows_of_yes_and_no(checkpoint: Checkpoint) -> Tensor:
    checkpoint.require(_lm_head_name(checkpoint))
    head = checkpoint.tensors[_lm_head_name(checkpoint)]
    tokens = _yes_and_no(checkpoint)
    if not all(type(token) is int and 0 <= token < head.rows for token in tokens):
        raise ModelError(checkpoint.vocabulary.source, "damaged: a reranker needs the tokens yes and no")
    return Tensor.from_array(_CLASSIFIER, head.select(np.array(tokens)).values())
