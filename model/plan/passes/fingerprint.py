"""A digest of everything that decides the bits of a model's keys and values.

KV pages on disk are named by it, so a change to its value turns them all into misses.
"""

from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer, Op, Rope
from octavo.model.weights.tensor import Tensor

_ARRAYS_AT_ONCE = 8  # a back end may read each array only to have it hashed, so few are held at a time
_PIECE_BYTES = 1 << 24  # of a mapped weight


def fingerprint(plan: Plan, weights: Iterable[NDArray[Any]], arithmetic: str) -> bytes:
    """Hashes the ops, the `weights` as a back end holds them, and a name for that back end's `arithmetic`.

    No back end holds a mapped weight, so that is read from its file here.
    """
    pieces = (piece for tensor in plan.mapped_tensors() for piece in _pieces(tensor))
    return _digest(plan, chain(weights, pieces), arithmetic)


def _pieces(tensor: Tensor) -> Iterator[NDArray[Any]]:
    step = 1 + _PIECE_BYTES * tensor.rows // tensor.nbytes
    for start in range(0, tensor.rows, step):
        yield tensor.read(start, min(start + step, tensor.rows))


def _digest(plan: Plan, weights: Iterable[NDArray[Any]], arithmetic: str) -> bytes:
    ids: dict[Hashable, int] = {}
    ops = [_describe_op(op, ids) for op in plan.ops]
    digests: list[bytes] = []
    pending = iter(weights)
    with ThreadPoolExecutor(_ARRAYS_AT_ONCE) as pool:
        while arrays := list(islice(pending, _ARRAYS_AT_ONCE)):
            digests += pool.map(lambda array: sha256(np.ascontiguousarray(array).data).digest(), arrays)
    return sha256(repr((ops, digests, arithmetic)).encode()).digest()


def sampled_fingerprint(plan: Plan) -> bytes:
    """Hashes the ops and three rows of each weight, which cheaply tells a model from its fine-tunes."""

    def sample(tensor: Tensor) -> NDArray[Any]:
        rows = [0] if tensor.indivisible else [0, tensor.rows // 2, tensor.rows - 1]
        return np.concatenate([tensor.read(row, row + 1) for row in rows])

    return _digest(plan, map(sample, plan.tensors()), "")


def _describe_op(op: Op, ids: dict[Hashable, int]) -> object:
    """Turns an op into plain values. `ids` numbers buffers and weights, whose names depend on the file."""

    def describe(value: object) -> object:
        match value:
            case Buffer():
                return ids.setdefault(value, len(ids)), value.rows.name, value.width
            case Tensor():
                return ids.setdefault(value, len(ids)), value.type.name, value.shape
            case Rope():
                return value.frequencies.tolist(), value.magnitude, *(value.axes or ())
            case tuple():
                return list(map(describe, value))
            case None | int() | float() | str() | np.generic():
                return value
        # The repr of anything else may hold an address, or leave values out as a long array's does.
        raise TypeError(f"cannot fingerprint the {type(value).__name__} in {type(op).__name__}")

    operands = (getattr(op, name) for name in (*op.input_fields, *op.weight_fields))
    return type(op).__name__, describe((op.out, *operands, *op.attributes.values()))
