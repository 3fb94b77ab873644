"""Ops that no pass, back end or sharding has heard of are handled by what they declare, or are refused."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from octavo.model.backends import reference
from octavo.model.distributed.sharding import Layout, shard_of
from octavo.model.errors import ModelError
from octavo.model.loader import load_model, start_backend
from octavo.model.plan.batch import Chunk
from octavo.model.plan.caches import StateCache
from octavo.model.plan.ops import Buffer, Cost, Op, Rows, SelectRows, WeightUse
from octavo.model.plan.passes.fingerprint import sampled_fingerprint
from octavo.model.plan.passes.quantize import quantize
from octavo.model.plan.passes.select_rows import select_rows_early
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F32, Q4_0
from tests.support import gpus, tiny
from tests.support.backends import one_sequence
from tests.support.ops import normal, tensor

CAPACITY = one_sequence(16)
DECLARATIONS = {
    "input_fields": (),
    "weight_fields": {},
    "caches": (),
    "rows_independent": True,
    "cost": Cost(),
}


@dataclass(frozen=True)
class RunningSum(Op):
    """A stateful op: each row is the decayed sum of its sequence's rows so far, times a matrix."""

    x: Buffer
    weight: Tensor
    decay: float

    input_fields = ("x",)
    weight_fields = {"weight": WeightUse.MATMUL}
    caches = (StateCache(24),)
    rows_independent = False
    cost = Cost(per_token=1000)


class OnlyStateful(RunningSum):
    rows_independent = True


class OnlyDependent(RunningSum):
    caches = ()


class Rowwise(RunningSum):
    caches = ()
    rows_independent = True


@pytest.fixture(scope="module")
def llama(tiny_llama):
    return load_model(str(tiny_llama), "none", kv_type="f32").plan


def with_op(plan, op_class=RunningSum, decay=0.9):
    """Inserts the op after the last layer, just before the rows are selected."""
    at = next(index for index, op in enumerate(plan.ops) if isinstance(op, SelectRows))
    x = plan.ops[at].x
    out = Buffer("running sum", Rows.TOKENS, x.width)
    op = op_class(out, x, tensor(normal("running sum", x.width, x.width)), decay)
    return replace(plan, ops=(*plan.ops[:at], op, replace(plan.ops[at], x=out), *plan.ops[at + 1 :]))


def new_op(plan):
    (op,) = (op for op in plan.ops if isinstance(op, RunningSum))
    return op


@pytest.mark.parametrize("forgotten", DECLARATIONS)
def test_an_op_that_forgets_a_declaration_cannot_be_created(forgotten):
    out = Buffer("out", Rows.TOKENS, 8)
    assert type("Complete", (Op,), DECLARATIONS)(out).inputs == ()
    others = {name: value for name, value in DECLARATIONS.items() if name != forgotten}
    with pytest.raises(TypeError, match=f"Forgetful.*{forgotten}"):
        type("Forgetful", (Op,), others)(out)


@pytest.mark.parametrize(("declaration", "field"), [("input_fields", "x"), ("weight_fields", "weight")])
def test_an_op_with_an_undeclared_operand_cannot_be_created(llama, declaration, field):
    forgetful = type("Forgetful", (RunningSum,), {declaration: DECLARATIONS[declaration]})
    with pytest.raises(TypeError, match=rf"Forgetful\.{field} is in neither"):
        with_op(llama, forgetful)


def test_a_stateful_op_after_the_last_attention_sees_every_token(llama, monkeypatch):
    def logits(plan):
        """Of a prompt's last token, after a first chunk that wants none."""
        state = np.zeros(new_op(plan).x.width, np.float32)

        def running_sum(op, step):
            sums = np.empty_like(step[op.x])
            for index, row in enumerate(step[op.x]):
                state[:] = op.decay * state + row
                sums[index] = state
            return sums @ step[op.weight].T

        monkeypatch.setitem(reference.FORWARD, RunningSum, running_sum)
        backend = reference.ReferenceBackend(plan, CAPACITY)
        tokens = tiny.tokens(12)
        backend.forward([Chunk(tokens[:7], 0, [0], 0)])
        return backend.forward([Chunk(tokens[7:], 7, [0], 1)])

    plan = with_op(llama)
    assert np.array_equal(logits(select_rows_early(plan)), logits(plan))


@pytest.mark.parametrize(
    ("op_class", "rows"), [(OnlyStateful, Rows.TOKENS), (OnlyDependent, Rows.TOKENS), (Rowwise, Rows.OUTPUTS)]
)
def test_rows_are_dropped_only_before_an_op_with_no_cache_and_independent_rows(llama, op_class, rows):
    op = new_op(select_rows_early(with_op(llama, op_class)))
    assert op.x.rows is op.out.rows is rows


def test_a_new_ops_weights_cache_and_cost_are_counted(llama):
    plan = with_op(llama)
    assert set(plan.tensors()) - set(llama.tensors()) == {new_op(plan).weight}
    assert plan.caches == [*llama.caches, StateCache(24)]
    attention = sum(4 * op.q.width for op in llama.attentions())
    assert plan.doubling_depth == pytest.approx(llama.doubling_depth + 1000 / attention)
    assert new_op(plan).weight.type == F32
    assert new_op(quantize(plan, Q4_0)).weight.type == Q4_0


def test_a_new_ops_attributes_are_in_the_fingerprint_or_are_refused(llama):
    first, again, other = (sampled_fingerprint(with_op(llama, decay=decay)) for decay in (0.9, 0.9, 0.8))
    assert first == again != other
    with pytest.raises(TypeError, match="cannot fingerprint the ndarray in RunningSum"):
        sampled_fingerprint(with_op(llama, decay=np.ones(2000)))


@pytest.mark.parametrize("backend", ["numpy", "cpu", "webgpu"])
def test_a_back_end_that_lacks_an_op_names_it_before_it_reads_the_matrices(llama, backend):
    def unread(start, stop):
        pytest.fail("a matrix was read")

    if backend == "webgpu":
        gpus.require()
    plan = with_op(llama)
    plan = plan.with_tensors({each: replace(each, read=unread) for each in plan.tensors() if each.rows > 1})
    with pytest.raises(ModelError, match=f"^--backend {backend}: unsupported op RunningSum"):
        start_backend(backend, plan, CAPACITY, threads=1)


def test_tensor_parallelism_names_an_op_that_it_lacks(llama):
    with pytest.raises(ModelError, match=r"^--tensor-parallel-size 2: unsupported op RunningSum"):
        shard_of(with_op(llama), Layout(tensor=2), 0)


@pytest.mark.parametrize("kind", [RunningSum, OnlyDependent])
def test_a_pipeline_places_a_new_op(llama, kind):
    plan = with_op(llama, kind)
    stages = [shard_of(plan, Layout(pipeline=2), rank).plan for rank in range(2)]
    assert [new_op(plan) in stage.ops for stage in stages] == [False, True]
