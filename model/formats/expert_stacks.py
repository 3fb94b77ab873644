"""Stacks of experts. A file may hold one projection of all a layer's experts as one tensor of three axes.

A checkpoint has a matrix for each expert, so `blk.0.ffn_up_exps.weight` becomes `blk.0.ffn_up.E.weight`.
"""

import re

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.weights.checkpoint import Config
from octavo.model.weights.tensor import Tensor

_STACK = re.compile(r"(?P<layer>blk\.[0-9]{1,9})\.ffn_(?P<parts>gate|up|down|gate_up)_exps\.weight")
_EXPERT = re.compile(r"(?P<stem>blk\.[0-9]+\.ffn_(gate|up|down))\.(?P<number>[0-9]+)\.weight")


def unstacked(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Splits each stack into its experts, and an expert's fused matrix into its gate and up projections."""
    result = {}
    for name, tensor in tensors.items():
        stack = _STACK.fullmatch(name)
        if stack is None or "num_experts" not in config:
            result[name] = tensor
            continue
        parts = stack["parts"].split("_")
        count = config.size("num_experts")
        if len(tensor.shape) != 3 or tensor.shape[0] != count or tensor.shape[1] % len(parts):
            found = f"tensor {tensor.name} has shape {list(tensor.shape)}"
            raise ModelError(config.source, f"damaged: {found}, which is no stack of {count} experts")
        spans = np.split(np.arange(tensor.shape[1]), len(parts))
        for part, rows in zip(parts, spans, strict=True):
            for expert in range(count):
                matrix = tensor.matrix_at(expert)
                key = f"{stack['layer']}.ffn_{part}.{expert}.weight"
                result[key] = matrix.select(rows) if len(parts) > 1 else matrix
    return result


def stacked(tensors: dict[str, Tensor]) -> dict[str, tuple[tuple[int, ...], list[Tensor]]]:
    """Groups the tensors as GGUF holds them. Gives each name's shape, and the tensors that fill it."""
    groups: dict[str, dict[int, Tensor]] = {}
    for name, tensor in tensors.items():
        if expert := _EXPERT.fullmatch(name):
            groups.setdefault(f"{expert['stem']}_exps.weight", {})[int(expert["number"])] = tensor
        else:
            groups[name] = {0: tensor}
    stacks = {}
    for name, group in groups.items():
        shape = group[0].shape if name in tensors else (len(group), *group[0].shape)
        stacks[name] = shape, [group[number] for number in sorted(group)]
    return stacks
