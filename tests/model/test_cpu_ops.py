"""Each op of the cpu back end against the reference, on every instruction set, with guarded buffers."""

import platform
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from octavo.model.backends.cpu import CpuBackend, isa, trial
from octavo.model.backends.cpu.isa.neon import NEON
from octavo.model.backends.cpu.panels import PanelLayout
from octavo.model.backends.cpu.sampling import CompiledSoftmax
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.batch import Capacity, Chunk
from octavo.model.errors import ModelError
from octavo.model.loader import load_model
from octavo.model.plan import PlanBuilder, Rope
from octavo.model.quant import F32, WEIGHT_TYPES
from octavo.model.softmax import Softmax
from octavo.model.tensor import Tensor
from tests.support import arm
from tests.support.backends import INSTRUCTION_SETS, GuardedMemory, one_sequence
from tests.support.tiny import seeded

VOCABULARY = 37
# Rows that fill no tile, a sequence that crosses a block of keys, pages out of order, and a second step.
PAGES = [[3, 14, 0, 7, 9, 1, 12, 5, 10, 4], [13], [2, 15]]
STEPS = [[(0, 0, 139), (1, 0, 1), (2, 0, 17)], [(0, 139, 1), (1, 1, 2), (2, 17, 7)], [(0, 140, 1)]]
STEPS += [[(1, 3, 7)], [(1, 10, 3)]]  # few enough rows for weights to be read as they lie
CAPACITY = Capacity(tokens=157, outputs=157, sequences=3, context=160, pages=16)


@pytest.fixture(params=INSTRUCTION_SETS + [NEON] * (NEON not in INSTRUCTION_SETS), ids=lambda each: each.name)
def instruction_set(request, tmp_path, monkeypatch):
    if request.param in INSTRUCTION_SETS:
        yield request.param
    elif arm.MISSING:
        pytest.skip(f"needs {' and '.join(arm.MISSING)}")
    else:
        with arm.emulating(tmp_path, monkeypatch) as memory:
            monkeypatch.setitem(globals(), "GuardedMemory", lambda: memory)
            yield request.param


def tensor(values, kind=F32):
    raw = kind.encode(np.atleast_2d(values).astype(np.float32))
    return Tensor("tensor", kind, values.shape, lambda start, stop: raw[start:stop])


def normal(name, *shape):
    return seeded(name).standard_normal(shape)


def stored(name, kind, rows, columns):
    """Any bits at all where the type has integers, so that extreme values and signs occur."""
    blocks = np.frombuffer(seeded(name).bytes(kind.nbytes(rows * columns)), kind.block).copy()
    for field in kind.block.names:
        values = normal(name + field, *blocks[field].shape).astype(np.float32)
        if kind.name == "BF16":
            blocks[field] = values.view(np.uint32) >> 16
        elif kind.block[field].base.kind == "f":
            blocks[field] = values
    raw = blocks.view(np.uint8).reshape(rows, -1)
    return Tensor(name, kind, (rows, columns), lambda start, stop: raw[start:stop])


def rows(b, name, width, scale=1.0):
    return b.embed(tensor(normal(name, VOCABULARY, width) * scale))


def run(backend):
    outputs = []
    with closing(backend):
        for step in STEPS:
            tokens = seeded(str(step)).randint(0, VOCABULARY, 160).tolist()
            chunks = [Chunk(tokens[at : at + n], at, PAGES[sequence], n) for sequence, at, n in step]
            outputs.append(backend.forward(chunks).copy())
    return np.concatenate(outputs)


def compare(b, instruction_set, tolerance=1e-5, kv_type="f16"):
    plan, memory = b.finish(CAPACITY.context).with_kv_type(kv_type), GuardedMemory()
    expected, actual = (
        run(ReferenceBackend(plan, CAPACITY)),
        run(CpuBackend(plan, CAPACITY, 2, instruction_set, memory)),
    )
    assert memory.intact()
    finite = np.isfinite(expected)
    assert np.array_equal(np.isfinite(actual), finite)
    assert np.abs(actual[finite] - expected[finite]).max() <= tolerance * np.abs(expected[finite]).max()
    return actual


@pytest.mark.parametrize("kind", WEIGHT_TYPES.values(), ids=WEIGHT_TYPES)
def test_embed(instruction_set, kind):
    b = PlanBuilder()
    b.select_rows(b.embed(stored("table", kind, VOCABULARY, max(3, kind.block_size) * 3)))
    compare(b, instruction_set, 1e-6)


def test_embed_positions_and_add(instruction_set):
    b = PlanBuilder()
    b.select_rows(b.add(rows(b, "x", 21), b.embed(tensor(normal("positions", 160, 21)), "positions")))
    compare(b, instruction_set, 0)


@pytest.mark.parametrize("kind", WEIGHT_TYPES.values(), ids=WEIGHT_TYPES)
def test_linear(instruction_set, kind):
    """The inputs are exact in int8, so the integer kernels must agree as closely as the float ones."""
    b, width = PlanBuilder(), 67 if kind.is_float else 2 * kind.block_size
    inputs = seeded("x").randint(-63, 64, (VOCABULARY, width))
    inputs[:3] = [[63], [-63], [0]]
    for column, value in ((0, 127), (1, 126), (4, 0), (5, 0)):  # the largest input, and the largest four
        inputs[:, column::32] = value
    inputs[:, :8] *= seeded("signs").choice([-1, 1], (VOCABULARY, 1))
    x = b.embed(tensor(inputs * 2.0 ** seeded("scales").randint(-2, 2, (VOCABULARY, 1))))
    first = b.linear(x, stored("first", kind, 75, width), tensor(normal("bias", 75) * 1000))
    b.select_rows(b.add(first, b.linear(x, stored("second", kind, 75, width))))
    compare(b, instruction_set)


@pytest.mark.parametrize("kind", WEIGHT_TYPES.values(), ids=WEIGHT_TYPES)
def test_packed_weights_are_hardly_larger_than_stored(instruction_set, kind):
    assert PanelLayout(kind, 2048, instruction_set).panel_bytes <= 1.25 * instruction_set.lanes * kind.nbytes(
        2048
    )


def test_linear_rounds_its_inputs_to_the_nearest_step(instruction_set):
    b, inputs = PlanBuilder(), normal("x", VOCABULARY, 64)
    inputs[:, ::32] = 10  # which sets the step
    b.select_rows(b.linear(b.embed(tensor(inputs)), tensor(np.eye(64) * 127, WEIGHT_TYPES["Q8_0"])))
    compare(b, instruction_set, 0.501 / 127)


@pytest.mark.parametrize("name", ["Q8_0", "Q5_0", "Q6_K", "IQ4_NL"])
def test_the_largest_weights_and_inputs_do_not_overflow(instruction_set, name):
    """Equal inputs come to 63.25 steps, which are rounded to 63."""
    b, kind = PlanBuilder(), WEIGHT_TYPES[name]
    raw = np.repeat(np.uint8([0x00, 0x7F, 0x80, 0xFF]), kind.nbytes(256)).reshape(4, -1)
    raw.reshape(-1).view(kind.block)["d"] = 1
    x = b.embed(tensor(np.ones((VOCABULARY, 256)) * np.sign(normal("signs", VOCABULARY, 1))))
    b.select_rows(b.linear(x, Tensor(name, kind, (4, 256), lambda start, stop: raw[start:stop])))
    compare(b, instruction_set, 0.251 / 63.25)


@pytest.mark.parametrize("width", [3, 70])
@pytest.mark.parametrize("centered", [False, True])
def test_norm(instruction_set, width, centered):
    b = PlanBuilder()
    x, bias = (
        b.embed(tensor(normal("x", VOCABULARY, width) + 2)),
        tensor(normal("bias", width)) if centered else None,
    )
    b.select_rows(b.norm(x, tensor(normal("weight", width)), bias, 0.01, centered=centered))
    compare(b, instruction_set)


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize(
    ("function", "gated"), [("silu", True), ("gelu_tanh", False), ("gelu", False), ("tanh", False)]
)
def test_activation(instruction_set, function, gated, scale):
    b = PlanBuilder()
    b.select_rows(b.activation(function, rows(b, "x", 45, scale), rows(b, "up", 45) if gated else None))
    compare(b, instruction_set, 1e-6)


@pytest.mark.parametrize(("size", "pairs"), [(32, 16), (80, 40), (96, 13)])
def test_rotary(instruction_set, size, pairs):
    b = PlanBuilder()
    b.select_rows(b.rotary(rows(b, "x", 3 * size), size, Rope(0.7 ** np.arange(pairs))))
    compare(b, instruction_set, 1e-6)


@pytest.mark.parametrize(
    ("size", "heads", "kv_heads"),
    [(32, 4, 4), (35, 2, 1), (48, 7, 1), (64, 9, 3), (80, 2, 2), (96, 4, 2), (128, 50, 1), (256, 8, 2)],
)
def test_attention(instruction_set, size, heads, kv_heads):
    b = PlanBuilder()
    q, k, v = rows(b, "q", heads * size, 3), rows(b, "k", kv_heads * size), rows(b, "v", kv_heads * size)
    b.select_rows(b.attention(q, k, v, size, size**-0.5))
    compare(b, instruction_set)


@pytest.mark.parametrize(
    "options", [{"window": 1}, {"window": 9, "cap": 2.0}, {"window": 135}, {"causal": False}], ids=str
)
def test_attention_options(instruction_set, options):
    b = PlanBuilder()
    b.select_rows(b.attention(rows(b, "q", 96, 3), rows(b, "k", 32), rows(b, "v", 32), 32, 0.2, **options))
    compare(b, instruction_set)


@pytest.mark.parametrize(("kv_type", "size"), [("f32", 35), ("q8", 35), ("q8", 80)])
def test_attention_over_other_cache_types(instruction_set, kv_type, size):
    b = PlanBuilder()
    q, k, v = rows(b, "q", 4 * size, 3), rows(b, "k", 2 * size), rows(b, "v", 2 * size)
    b.select_rows(b.attention(q, k, v, size, size**-0.5))
    actual = compare(b, instruction_set, kv_type=kv_type)
    error = np.abs(actual - run(ReferenceBackend(b.finish(160), CAPACITY))).max()
    assert 1e-4 < error < 0.1


@pytest.mark.parametrize(("kv_type", "window"), [("f16", None), ("q8", 200)])
def test_keys_split_among_threads_give_the_same_bits(instruction_set, kv_type, window):
    b = PlanBuilder()
    b.select_rows(
        b.attention(rows(b, "q", 96, 3), rows(b, "k", 32), rows(b, "v", 32), 32, 0.2, window=window)
    )
    plan, tokens = b.finish(400).with_kv_type(kv_type), seeded("tokens").randint(0, VOCABULARY, 400).tolist()
    with closing(CpuBackend(plan, one_sequence(400), 3, instruction_set, GuardedMemory())) as backend:
        expected = backend.forward([Chunk(tokens, 0, range(25), 400)]).copy()
        for start, stop in [(128, 129), (254, 259), (323, 331), (399, 400)]:
            chunk = Chunk(tokens[start:stop], start, range(25), stop - start)
            assert np.array_equal(backend.forward([chunk]), expected[start:stop])


def test_norm_of_each_head_and_scale(instruction_set):
    b = PlanBuilder()
    b.select_rows(
        b.scale(b.norm(rows(b, "x", 63), tensor(normal("weight", 21)), None, 0.01, centered=False), 0.3)
    )
    compare(b, instruction_set)


@pytest.mark.parametrize(("count", "used", "normalized"), [(2, 2, True), (9, 3, False)])
def test_experts(instruction_set, count, used, normalized):
    """With two of two, each expert has more rows than one job takes. One token's scores are NaN."""
    b, scores = PlanBuilder(), normal("scores", VOCABULARY, count)
    scores[4] = np.nan
    shapes = [("F32", 45, 19), ("F16", 45, 19), ("F32", 19, 45)]
    weights = [
        tuple(stored(f"{n}{kind}{r}", WEIGHT_TYPES[kind], r, c) for n in range(count))
        for kind, r, c in shapes
    ]
    b.select_rows(
        b.experts(rows(b, "x", 19), b.embed(tensor(scores)), weights, "silu", used, normalized=normalized)
    )
    compare(b, instruction_set)


def test_the_cache_rounds_to_float16_as_numpy_does(instruction_set):
    """With equal values at every position, attention returns them as they were stored."""
    b, values = PlanBuilder(), np.r_[normal("v", 58), 1 + 2.0**-11, 1 + 3 * 2.0**-11, 0, 3e-8, 5e-6, -6e-5]
    zeros, v = rows(b, "zero", 64, 0), b.embed(tensor(np.tile(values, (VOCABULARY, 1))))
    b.select_rows(b.attention(zeros, zeros, v, 64, 1.0))
    assert np.array_equal(compare(b, instruction_set)[0], values.astype(np.float32).astype(np.float16))


@pytest.mark.parametrize(("kv_type", "fault"), [("f16", 70000), ("f32", np.nan), ("q8", np.inf)])
def test_a_faulty_value_does_not_reach_earlier_tokens(instruction_set, kv_type, fault):
    b, values = PlanBuilder(), normal("v", 160, 32)
    values[20, 7] = fault
    b.select_rows(
        b.attention(
            rows(b, "q", 64), rows(b, "k", 32), b.embed(tensor(values), "positions"), 32, 0.2, window=9
        )
    )
    finite = np.isfinite(compare(b, instruction_set, kv_type=kv_type)[:139]).all(axis=1)
    assert np.flatnonzero(~finite).tolist() == list(range(20, 29))


def test_a_numeric_fault_shows_in_its_own_rows_only(instruction_set):
    b, inputs = PlanBuilder(), normal("x", VOCABULARY, 64)
    inputs[5, 40], inputs[6, 3] = np.nan, np.inf
    x = b.linear(b.embed(tensor(inputs)), tensor(normal("w", 32, 64), WEIGHT_TYPES["Q4_0"]))
    b.select_rows(b.activation("silu", x))
    faulty = ~np.isfinite(compare(b, instruction_set, 0.02)).all(axis=1)
    assert 0 < faulty.sum() < 20


@pytest.mark.parametrize("target", INSTRUCTION_SETS, ids=lambda each: each.name)
@pytest.mark.parametrize("width", [5, 1027])
def test_softmax_for_sampling(target, width):
    logits = np.round(normal("logits", width) * 4).astype(np.float32)  # with ties
    logits[2] = -np.inf
    expected, ours, peak = logits.copy(), CompiledSoftmax(width, target), logits.max().item()
    assert ours.weigh(logits, peak, 0.7) == pytest.approx(Softmax().weigh(expected, peak, 0.7), rel=1e-5)
    assert logits == pytest.approx(expected, rel=1e-5, abs=0)
    for token in range(width):
        assert ours.mass_before(logits, token) == pytest.approx(
            Softmax().mass_before(logits, token), rel=1e-5
        )


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS, ids=lambda each: each.name)
def test_the_trial_passes_good_kernels(instruction_set):
    assert trial.passes_trial(
        instruction_set, [WEIGHT_TYPES[name] for name in ("BF16", "Q8_0", "Q4_K")], "q8"
    )


@pytest.mark.parametrize("tokens", [4, 2])
def test_the_trial_finds_one_faulty_tile(tokens):
    def dot(steps, largest):
        sums = portable.dot(steps, largest)
        return [[each * int(len(row) != tokens) for each in row] for row in sums]

    portable = isa.INSTRUCTION_SETS[-1]
    faulty = replace(portable, tiles={6: 1, 4: 1, 2: 1, 1: 1}, dot=dot)
    assert not trial.passes_trial(faulty, [WEIGHT_TYPES["Q4_0"]], "f16")


def test_kernels_that_fail_their_trial_are_not_used(tiny_llama, monkeypatch, caplog):
    portable = isa.INSTRUCTION_SETS[-1]
    faulty = replace(
        portable,
        name="faulty",
        signed_weights=False,
        proven=False,
        dot=lambda steps, _: portable.dot(steps, 15),
    )
    monkeypatch.setattr(isa, "supported", lambda: [faulty, portable])
    plan = load_model(str(tiny_llama)).plan
    assert trial.choose_instruction_set(plan) is portable
    assert "faulty kernels gave wrong results" in caplog.text
    with pytest.raises(ModelError, match="which has faulty, portable"):
        trial.choose_instruction_set(plan, "avx2")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's x86 target")
@pytest.mark.parametrize(
    "target", [each for each in isa.INSTRUCTION_SETS if "avx" in each.name], ids=lambda each: each.name
)
def test_every_x86_instruction_set_compiles(target):
    b = PlanBuilder()
    x = rows(b, "x", 256)
    for name in ("F16", "Q8_0", "Q4_0", "Q6_K", "IQ4_XS"):  # between them, every operation of a set
        x = b.linear(x, stored(name, WEIGHT_TYPES[name], 256, 256))
    b.select_rows(b.attention(x, x, x, 64, 1.0))
    with closing(CpuBackend(b.finish(160), CAPACITY, 1, target)) as backend:
        assert target.name in backend.description
