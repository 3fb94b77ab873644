"""Hugging Face's tensor names, which vary by family, in the checkpoint's words."""

import re

from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F32

NOT_WEIGHTS = re.compile(
    # Buffers that older versions of transformers saved. GPT-2's "biases" here are masks.
    r"(\.attn\.(masked_)?bias|\.rotary_emb\.inv_freq|\.position_ids)$"
    # The heads that BERT was pretrained with, and the eyes of Gemma 3.
    r"|^cls\.(predictions|seq_relationship)\.|^(model\.)?(vision_tower|multi_modal_projector)\."
)

_NAME = re.compile(
    r"(?:(?:language_model|model|transformer|bert|encoder)\.)*(?:(?:layers?|h)\.([0-9]+)\.)?(.+)\.(weight|bias|gamma|beta)"
)
_EXPERT = re.compile(r"(?:mlp|block_sparse_moe)\.experts\.([0-9]+)\.(.+)")
_EXPERT_MODULES = {"w1": "ffn_gate", "w3": "ffn_up", "w2": "ffn_down"}
_EXPERT_MODULES |= {f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}

_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "ln_f": "output_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "pooler.dense": "cls",
    "classifier": "cls.output",
}
_LATER_GEMMAS = _MODULES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
# Conv1D modules, whose matrices are [inputs, outputs].
_TRANSPOSED = {
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def translate(tensor: Tensor, family: str) -> tuple[str, Tensor]:
    """A name that is not known stays as it is, and is reported when no plan uses it."""
    match = _NAME.fullmatch(tensor.name)
    if match is None:
        return tensor.name, tensor
    layer, module, part = match.groups()
    name = (_LATER_GEMMAS if family in ("gemma2", "gemma3_text") else _MODULES).get(
        module
    ) or _TRANSPOSED.get(module)
    if (expert := _EXPERT.fullmatch(module)) and expert[2] in _EXPERT_MODULES:
        name = f"{_EXPERT_MODULES[expert[2]]}.{expert[1]}"
    if name is None:
        return tensor.name, tensor
    if module in _TRANSPOSED and len(tensor.shape) == 2:
        tensor = (tensor if tensor.type.is_float else tensor.converted(F32)).transposed()
    if family.startswith("gemma") and name.endswith("norm"):  # Gemma stores how far a norm's weight is from 1
        tensor = Tensor.of(tensor.name, tensor.values() + 1)
    part = {"gamma": "weight", "beta": "bias"}.get(part, part)
    return f"blk.{layer}.{name}.{part}" if layer else f"{name}.{part}", tensor
