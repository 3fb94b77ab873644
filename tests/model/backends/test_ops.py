"""Each op against the reference: on every instruction set of the cpu back end, and on webgpu."""

from contextlib import closing

import numpy as np
import pytest

from octavo.model.backends.cpu import CpuBackend
from octavo.model.backends.cpu.isa.neon import NEON
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.errors import ModelError
from octavo.model.plan.batch import Chunk
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Rope
from octavo.model.plan.ops.experts import Router
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import WEIGHT_TYPES
from tests.support import arm, gpus, ops
from tests.support.backends import INSTRUCTION_SETS, one_sequence
from tests.support.ops import (
    CAPACITY,
    VOCABULARY,
    compare,
    normal,
    rows,
    rows_exact_in_int8,
    run,
    stored,
    tensor,
)
from tests.support.tiny import seeded

CPUS = INSTRUCTION_SETS if NEON in INSTRUCTION_SETS else [*INSTRUCTION_SETS, NEON]


@pytest.fixture(
    params=[
        pytest.param(each, marks=() if each is INSTRUCTION_SETS[0] else pytest.mark.slow)
        for each in (*CPUS, gpus.usual)
    ],
    ids=lambda each: getattr(each, "name", "webgpu"),
)
def target(request, tmp_path, monkeypatch):
    if request.param is not NEON or NEON in INSTRUCTION_SETS:
        yield request.param
    elif arm.MISSING:
        pytest.skip(f"needs {' and '.join(arm.MISSING)}")
    else:
        with arm.emulating(tmp_path, monkeypatch) as memory:
            monkeypatch.setattr(ops, "GuardedMemory", lambda: memory)
            yield request.param


@pytest.mark.parametrize("kind", WEIGHT_TYPES.values(), ids=WEIGHT_TYPES)
def test_embed(target, kind):
    b = PlanBuilder()
    b.select_rows(b.embed(stored("table", kind, VOCABULARY, max(3, kind.block_size) * 3)))
    compare(b, target, 1e-6)


def test_embed_positions_and_add(target):
    b = PlanBuilder()
    b.select_rows(b.add(rows(b, "x", 21), b.embed(tensor(normal("positions", 160, 21)), "positions")))
    compare(b, target, 0)


@pytest.mark.parametrize("kind", WEIGHT_TYPES.values(), ids=WEIGHT_TYPES)
def test_linear(target, kind):
    """The inputs are exact in int8, so the integer kernels must agree as closely as the float ones."""
    b = PlanBuilder()
    width = 67 if kind.is_float else 2 * kind.block_size
    x = rows_exact_in_int8(b, width)
    first = b.linear(x, stored("first", kind, 75, width), tensor(normal("bias", 75) * 1000))
    b.select_rows(b.add(first, b.linear(x, stored("second", kind, 75, width))))
    compare(b, target)


def test_linear_rounds_its_inputs_to_the_nearest_step(target):
    b = PlanBuilder()
    inputs = normal("x", VOCABULARY, 64)
    inputs[:, ::32] = 10  # which sets the step
    b.select_rows(b.linear(b.embed(tensor(inputs)), tensor(np.eye(64) * 127, WEIGHT_TYPES["Q8_0"])))
    compare(b, target, 0.501 / 127)


@pytest.mark.parametrize("name", ["Q8_0", "Q5_0", "Q6_K", "IQ4_NL"])
def test_the_largest_weights_and_inputs_do_not_overflow(target, name):
    """Equal inputs come to 63.25 steps, which are rounded to 63."""
    b = PlanBuilder()
    kind = WEIGHT_TYPES[name]
    raw = np.repeat(np.uint8([0x00, 0x7F, 0x80, 0xFF]), kind.nbytes(256)).reshape(4, -1)
    raw.reshape(-1).view(kind.block)["d"] = 1
    x = b.embed(tensor(np.ones((VOCABULARY, 256)) * np.sign(normal("signs", VOCABULARY, 1))))
    b.select_rows(b.linear(x, Tensor(name, kind, (4, 256), lambda start, stop: raw[start:stop])))
    compare(b, target, 0.251 / 63.25)


@pytest.mark.parametrize("width", [3, 70])
@pytest.mark.parametrize("centered", [False, True])
def test_norm(target, width, centered):
    b = PlanBuilder()
    x = b.embed(tensor(normal("x", VOCABULARY, width) + 2))
    bias = tensor(normal("bias", width)) if centered else None
    b.select_rows(b.norm(x, tensor(normal("weight", width)), bias, 0.01, centered=centered))
    compare(b, target)


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize(
    ("function", "gated"),
    [("silu", True), ("gelu_tanh", False), ("gelu", False), ("tanh", False), ("relu", False)],
)
def test_activation(target, function, gated, scale):
    b = PlanBuilder()
    b.select_rows(b.activation(function, rows(b, "x", 45, scale), rows(b, "up", 45) if gated else None))
    compare(b, target, 1e-6)


def test_products_by_element_head_and_row(target):
    b = PlanBuilder()
    x = b.multiply(rows(b, "x", 63), b.activation("relu2", rows(b, "squared", 63)))
    for width in (63, 3, 1):
        x = b.activation("sigmoid", rows(b, f"gate {width}", width, 3), x)
    b.select_rows(b.multiply(rows(b, "factors", 9), x))
    compare(b, target, 1e-6)


def test_a_sigmoid_is_flat_far_out_and_keeps_a_nan(target):
    b = PlanBuilder()
    values = normal("x", VOCABULARY, 21) * 30
    values[5, 20] = np.nan
    b.select_rows(b.activation("sigmoid", b.embed(tensor(values))))
    assert np.isnan(compare(b, target, 1e-6)).any()


def test_norms_with_a_weight_for_each_group_or_none(target):
    b = PlanBuilder()
    weight, bias = (tensor(normal(name, 63)) for name in ("weight", "bias"))
    grouped = b.norm(rows(b, "x", 63), weight, bias, 0.01, size=21)
    b.select_rows(b.add(b.norm(grouped, None, None, 0.01), b.norm(grouped, None, None, 0.01, size=7)))
    compare(b, target)


def test_slices_of_a_buffer_and_of_a_fused_matmul(target):
    b = PlanBuilder()
    x = rows(b, "x", 70)
    first, second = (b.linear(x, tensor(normal(name, 45, 70))) for name in ("first", "second"))
    inner = b.slice_columns(b.slice_columns(second, 3, 40), 19, 21)
    projected = b.linear(b.slice_columns(x, 5, 33), tensor(normal("third", 21, 33)))
    b.select_rows(b.add(b.add(inner, b.slice_columns(first, 24, 21)), projected))
    compare(b, target)


def test_scale_by_position(target):
    b = PlanBuilder()
    b.select_rows(b.scale_by_position(b.embed(tensor(np.ones((VOCABULARY, 21)))), 0.5, 23))
    expected = 1 + 0.5 * np.log(1 + np.arange(139) // 23)
    assert np.allclose(compare(b, target, 1e-7)[:139], expected[:, None])


@pytest.mark.parametrize(("size", "pairs"), [(32, 16), (80, 40), (96, 13)])
def test_rotary(target, size, pairs):
    b = PlanBuilder()
    b.select_rows(b.rotary(rows(b, "x", 3 * size), size, Rope(0.7 ** np.arange(pairs))))
    compare(b, target, 1e-6)


@pytest.mark.parametrize(
    ("size", "heads", "kv_heads"),
    [
        (32, 4, 4),
        (35, 2, 1),
        (48, 7, 1),
        (64, 9, 3),
        (80, 2, 2),
        (96, 4, 2),
        (128, 50, 1),
        (256, 8, 2),
        (512, 13, 1),
    ],
)
def test_attention(target, size, heads, kv_heads):
    b = PlanBuilder()
    q = rows(b, "q", heads * size, 3)
    k = rows(b, "k", kv_heads * size)
    v = rows(b, "v", kv_heads * size)
    b.select_rows(b.attention(q, k, v, size, size**-0.5))
    compare(b, target)


@pytest.mark.parametrize(
    "options", [{"window": 1}, {"window": 9, "cap": 2.0}, {"window": 135}, {"causal": False}], ids=str
)
def test_attention_options(target, options):
    b = PlanBuilder()
    b.select_rows(b.attention(rows(b, "q", 96, 3), rows(b, "k", 32), rows(b, "v", 32), 32, 0.2, **options))
    compare(b, target)


@pytest.mark.parametrize(("kv_type", "size"), [("f32", 35), ("q8", 35), ("q8", 80)])
def test_attention_over_other_cache_types(target, kv_type, size):
    b = PlanBuilder()
    q = rows(b, "q", 4 * size, 3)
    k = rows(b, "k", 2 * size)
    v = rows(b, "v", 2 * size)
    b.select_rows(b.attention(q, k, v, size, size**-0.5))
    actual = compare(b, target, kv_type=kv_type)
    error = np.abs(actual - run(ReferenceBackend(b.finish(160), CAPACITY))).max()
    assert 1e-4 < error < 0.1


@pytest.mark.parametrize(
    ("size", "heads", "options"), [(80, 14, {}), (64, 4, {"window": 9, "cap": 2.0})], ids=str
)
def test_attention_in_int8(target, size, heads, options):
    b = PlanBuilder()
    q = rows(b, "q", heads * size, 3)
    b.select_rows(b.attention(q, rows(b, "k", 2 * size), rows(b, "v", 2 * size), size, size**-0.5, **options))
    if target in CPUS:
        compare(b, target, kv_type="int8")
    else:
        with pytest.raises(ModelError, match=r"webgpu.*--kv-cache-dtype int8"):
            compare(b, target, kv_type="int8")


def test_norm_of_each_head_and_scale(target):
    b = PlanBuilder()
    b.select_rows(
        b.scale(b.norm(rows(b, "x", 63), tensor(normal("weight", 21)), None, 0.01, centered=False), 0.3)
    )
    compare(b, target)


@pytest.mark.parametrize(("count", "used", "normalized"), [(2, 2, True), (9, 3, False)])
def test_experts(target, count, used, normalized):
    """With two of two, each expert has more rows than one job takes. One token's scores are NaN."""
    b = PlanBuilder()
    scores = normal("scores", VOCABULARY, count)
    scores[4] = np.nan
    shapes = [("F32", 45, 19), ("F16", 45, 19), ("F32", 19, 45)]
    weights = [
        tuple(stored(f"{n}{kind}{r}", WEIGHT_TYPES[kind], r, c) for n in range(count))
        for kind, r, c in shapes
    ]
    b.select_rows(
        b.experts(rows(b, "x", 19), b.embed(tensor(scores)), weights, "silu", Router(used, normalized))
    )
    compare(b, target)


def test_the_cache_rounds_to_float16_as_numpy_does(target):
    """With equal values at every position, attention returns them as they were stored."""
    b = PlanBuilder()
    values = np.r_[normal("v", 58), 1 + 2.0**-11, 1 + 3 * 2.0**-11, 0, 3e-8, 5e-6, -6e-5]
    zeros = rows(b, "zero", 64, 0)
    v = b.embed(tensor(np.tile(values, (VOCABULARY, 1))))
    b.select_rows(b.attention(zeros, zeros, v, 64, 1.0))
    assert np.array_equal(compare(b, target)[0], values.astype(np.float32).astype(np.float16))


@pytest.mark.parametrize(("kv_type", "fault"), [("f16", 70000), ("f32", np.nan), ("q8", np.inf)])
def test_a_faulty_value_does_not_reach_earlier_tokens(target, kv_type, fault):
    b = PlanBuilder()
    values = normal("v", 160, 32)
    values[20, 7] = fault
    b.select_rows(
        b.attention(
            rows(b, "q", 64), rows(b, "k", 32), b.embed(tensor(values), "positions"), 32, 0.2, window=9
        )
    )
    finite = np.isfinite(compare(b, target, kv_type=kv_type)[:139]).all(axis=1)
    assert np.flatnonzero(~finite).tolist() == list(range(20, 29))


def test_a_numeric_fault_shows_in_its_own_rows_only(target):
    b = PlanBuilder()
    inputs = normal("x", VOCABULARY, 64)
    inputs[5, 40] = np.nan
    inputs[6, 3] = np.inf
    x = b.linear(b.embed(tensor(inputs)), tensor(normal("w", 32, 64), WEIGHT_TYPES["Q4_0"]))
    b.select_rows(b.activation("silu", x))
    faulty = ~np.isfinite(compare(b, target, 0.02)).all(axis=1)
    assert 0 < faulty.sum() < 20


@pytest.mark.parametrize(("kv_type", "window"), [("f16", None), ("q8", 200)])
def test_keys_split_among_threads_give_the_same_bits(target, kv_type, window):
    if target not in CPUS:
        pytest.skip("only the cpu back end promises the same bits")
    b = PlanBuilder()
    b.select_rows(
        b.attention(rows(b, "q", 96, 3), rows(b, "k", 32), rows(b, "v", 32), 32, 0.2, window=window)
    )
    plan = b.finish(400).with_kv_type(kv_type)
    tokens = seeded("tokens").randint(0, VOCABULARY, 400).tolist()
    with closing(CpuBackend(plan, one_sequence(400), 3, target, ops.GuardedMemory())) as backend:
        expected = backend.forward([Chunk(tokens, 0, range(25), 400)]).copy()
        for start, stop in [(128, 129), (254, 259), (323, 331), (399, 400)]:
            chunk = Chunk(tokens[start:stop], start, range(25), stop - start)
            assert np.array_equal(backend.forward([chunk]), expected[start:stop])
