"""The order of Q's and K's rows in llama.cpp's and llama2.c's files, where RoPE pairs are neighbours."""

import numpy as np

from octavo.model.checkpoint import Config
from octavo.model.errors import ModelError
from octavo.model.tensor import Tensor


def reordered(tensors: dict[str, Tensor], config: Config, *, interleave: bool = False) -> dict[str, Tensor]:
    """From interleaved to half-split, or the other way. Whole rows move, so nothing is decoded."""
    heads = config.size("num_attention_heads")
    counts = {"attn_q": heads, "attn_k": config.size("num_key_value_heads", heads)}

    def reorder(tensor: Tensor, count: int) -> Tensor:
        if len(tensor.shape) > 2 or tensor.shape[0] % (2 * count):
            raise ModelError(
                config.source, f"damaged: tensor {tensor.name} does not divide into {count} heads"
            )
        rows = np.arange(tensor.shape[0]).reshape(count, -1)
        turned = config.section("rope_parameters").size("rotary_dim", rows.shape[1])
        order = np.hstack([rows[:, :turned:2], rows[:, 1:turned:2], rows[:, turned:]]).ravel()
        return tensor.select(np.argsort(order) if interleave else order)

    modules = {name: name.split(".")[-2:][0] for name in tensors}
    return {
        name: reorder(t, counts[modules[name]]) if modules[name] in counts else t
        for name, t in tensors.items()
    }
