"""Hugging Face's tensor names, which vary by family, in the checkpoint's words."""

import re

from octavo.model.tensor import Tensor

# Buffers that older versions of transformers saved beside the weights. GPT-2's "biases" here are masks.
NOT_WEIGHTS = re.compile(r"(\.attn\.(masked_)?bias|\.rotary_emb\.inv_freq)$")

_NAME = re.compile(r"(?:model\.|transformer\.)?(?:(?:layers|h)\.([0-9]+)\.)?(.+)\.(weight|bias)")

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
}
# Conv1D modules, whose matrices are [inputs, outputs].
_TRANSPOSED = {
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def translate(tensor: Tensor) -> tuple[str, Tensor]:
    """A name that is not known stays as it is, and is reported when no plan uses it."""
    match = _NAME.fullmatch(tensor.name)
    if match is None:
        return tensor.name, tensor
    layer, module, part = match.groups()
    name = _MODULES.get(module) or _TRANSPOSED.get(module)
    if name is None:
        return tensor.name, tensor
    if module in _TRANSPOSED and len(tensor.shape) == 2:
        tensor = tensor.transposed()
    return f"blk.{layer}.{name}.{part}" if layer else f"{name}.{part}", tensor
