"""Translates Hugging Face's tensor names into the checkpoint's, which are GGUF's."""

import re
from collections.abc import Iterable

from octavo.model.families.family import HuggingFaceSpec
from octavo.model.formats import other_parts
from octavo.model.weights.tensor import Tensor

# What most decoders have. A family's record adds to each of these three.
_USUAL_IGNORED = (r"\.(rotary_emb\.inv_freq|position_ids)$",)  # buffers that older transformers saved
_USUAL_PREFIXES = ("language_model", "model", "transformer", "encoder")
_USUAL_NAMES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.*.gate_proj": "ffn_gate",
    "mlp.experts.*.up_proj": "ffn_up",
    "mlp.experts.*.down_proj": "ffn_down",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "norm": "output_norm",
    "lm_head": "output",
}

_EXPERT = re.compile(r"(.*\bexperts)\.([0-9]+)\.(.+)")
# A bare parameter, which is no module's weight or bias, has no suffix.
_SUFFIXES = {None: "", "weight": ".weight", "bias": ".bias", "gamma": ".weight", "beta": ".bias"}


def ignored_names(spec: HuggingFaceSpec) -> re.Pattern[str]:
    """Makes the pattern that is found in the name of each saved tensor that the model does not use."""
    return re.compile("|".join((*_USUAL_IGNORED, *other_parts.HUGGING_FACE.values(), *spec.ignored_tensors)))


def renamed(tensors: Iterable[Tensor], spec: HuggingFaceSpec) -> dict[str, Tensor]:
    """Gives the tensors by GGUF's names. An unknown name stays, and is reported when no plan uses it."""
    names = {**_USUAL_NAMES, **spec.tensor_names}
    prefixes = "|".join(map(re.escape, (*_USUAL_PREFIXES, *spec.prefixes)))
    pattern = re.compile(
        rf"(?:(?:{prefixes})\.)*(?:(?:layers?|h)\.([0-9]+)\.)?(.+?)(?:\.(weight|bias|gamma|beta))?"
    )

    def translate(name: str) -> str:
        match = pattern.fullmatch(name)
        if match is None:
            return name
        layer, module, suffix = match.groups()
        expert_number = ""
        if expert := _EXPERT.fullmatch(module):
            module = f"{expert[1]}.*.{expert[3]}"
            expert_number = f".{expert[2]}"
        if module not in names:
            return name
        block = f"blk.{layer}." if layer else ""
        return f"{block}{names[module]}{expert_number}{_SUFFIXES[suffix]}"

    return {translate(tensor.name): tensor for tensor in tensors}
