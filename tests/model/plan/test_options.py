"""An option that a back end or a sharding has not heard of is refused by name, once a model uses it."""

from dataclasses import dataclass

import pytest

from octavo.model.distributed import tensor_parallel
from octavo.model.distributed.sharding import Layout, check_layout
from octavo.model.errors import ModelError
from octavo.model.loader import start_backend
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Scale
from tests.support import gpus
from tests.support.backends import one_sequence
from tests.support.ops import normal, rows, tensor


@dataclass(frozen=True)
class Shifted(Scale):
    shift: float = 0.0


def mlp(shift):
    b = PlanBuilder()
    x = b.linear(rows(b, "x", 8), tensor(normal("up", 8, 8)))
    x = b.append(Shifted(b.like(x, "shifted"), x, 2.0, shift))
    b.select_rows(b.linear(b.activation("silu", x), tensor(normal("down", 8, 8))))
    return b.finish(16)


def test_webgpu_refuses_an_unknown_option():
    gpus.require()
    start_backend("webgpu", mlp(0.0), one_sequence(16), threads=1).close()
    with pytest.raises(ModelError, match=r"^--backend webgpu: unsupported option shift of op Shifted"):
        start_backend("webgpu", mlp(1.0), one_sequence(16), threads=1)


def test_tensor_parallelism_refuses_an_unknown_option(monkeypatch):
    monkeypatch.setitem(tensor_parallel._RULES, Shifted, tensor_parallel._RULES[Scale])
    check_layout(mlp(0.0), Layout(tensor=2))
    with pytest.raises(ModelError, match=r"^--tensor-parallel-size 2: unsupported option shift of op"):
        check_layout(mlp(1.0), Layout(tensor=2))
