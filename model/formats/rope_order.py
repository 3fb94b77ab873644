"""The order of Q's and K's rows in llama.cpp's and llama2.c's files, where RoPE pairs are neighbours."""

import re

import numpy as np
from numpy.typing import NDArray

from octavo.model.errors import ModelError
from octavo.model.weights.checkpoint import Config
from octavo.model.weights.tensor import Tensor

_QUERY_OR_KEY = re.compile(r"blk\.(?P<layer>[0-9]{1,9})\.(?P<module>attn_(q|k|qkv))\.(weight|bias)")


def reordered(tensors: dict[str, Tensor], config: Config, *, interleave: bool = False) -> dict[str, Tensor]:
    """Reorders Q and K from interleaved to half-split, or back. Whole rows move, so nothing is decoded."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if match := _QUERY_OR_KEY.fullmatch(name):
            order = _half_split_order(tensor, match["module"], config.for_layer(int(match["layer"])))
            result[name] = tensor.select(np.argsort(order) if interleave else order)
    return result


def _half_split_order(tensor: Tensor, module: str, config: Config) -> NDArray[np.intp]:
    q_heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", q_heads)
    # How many heads the module has, and how many of them, from the first on, RoPE turns.
    heads, rotary_heads = {
        "attn_q": (q_heads, q_heads),
        "attn_k": (kv_heads, kv_heads),
        "attn_qkv": (q_heads + 2 * kv_heads, q_heads + kv_heads),
    }[module]
    if len(tensor.shape) > 2 or tensor.shape[0] % (2 * heads):
        raise ModelError(config.source, f"damaged: tensor {tensor.name} does not divide into {heads} heads")
    rows = np.arange(tensor.shape[0]).reshape(heads, -1)
    rotary_dim = config.section("rope_parameters").size("rotary_dim", rows.shape[1])
    split = np.hstack([rows[:, :rotary_dim:2], rows[:, 1:rotary_dim:2], rows[:, rotary_dim:]])
    return np.vstack([split[:rotary_heads], rows[rotary_heads:]]).ravel()
