"""A digest of everything that decides the bits of a model's keys and values."""

from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer, Rope
from octavo.model.weights.tensor import Tensor

_AT_ONCE = 8  # arrays, since a back end may read each only to have it hashed


def fingerprint(plan: Plan, weights: Iterable[NDArray[Any]], arithmetic: str) -> bytes:
    """`weights` are as a back end holds them, and `arithmetic` stands for how it computes."""
    numbers: dict[Hashable, int] = {}

    def described(value: object) -> object:
        match value:
            case Buffer():
                return numbers.setdefault(value, len(numbers)), value.rows.name, value.width
            case Tensor():
                return numbers.setdefault(value, len(numbers)), value.type.name, value.shape
            case Rope():
                return value.frequencies.tolist(), value.magnitude
            case tuple():
                return list(map(described, value))
        return value

    ops = [(type(op).__name__, described(tuple(vars(op).values()))) for op in plan.ops]
    digests: list[bytes] = []
    pending = iter(weights)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        while arrays := list(islice(pending, _AT_ONCE)):
            digests += pool.map(lambda array: sha256(np.ascontiguousarray(array).data).digest(), arrays)
    return sha256(repr((ops, digests, arithmetic)).encode()).digest()


def sampled_fingerprint(plan: Plan) -> bytes:
    """From three rows of each weight. That tells models and their fine-tunes apart, at next to no cost."""

    def sample(tensor: Tensor) -> NDArray[Any]:
        rows = [0] if tensor.indivisible else [0, tensor.rows // 2, tensor.rows - 1]
        return np.concatenate([tensor.read(row, row + 1) for row in rows])

    return fingerprint(plan, map(sample, plan.tensors()), "")
