"""The cpu back end beyond its ops: layouts, sampling and the choice of an instruction set."""

import platform
import random
from contextlib import closing
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from octavo.model.backends.cpu import CpuBackend, isa, selftest
from octavo.model.backends.cpu.isa.avx512 import AVX512_VNNI
from octavo.model.backends.cpu.isa.neon import NEON
from octavo.model.backends.cpu.panels import PanelLayout
from octavo.model.backends.cpu.sampling import CompiledSoftmax
from octavo.model.backends.sampling import Softmax
from octavo.model.errors import ModelError
from octavo.model.loader import load_model
from octavo.model.plan.batch import Chunk
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.passes.select_rows import select_rows_early
from octavo.model.weights.types import WEIGHT_TYPES
from tests.support import tiny
from tests.support.backends import INSTRUCTION_SETS
from tests.support.ops import CAPACITY, compare, normal, rows, rows_exact_in_int8, run, stored


@pytest.mark.parametrize("instruction_set", [*INSTRUCTION_SETS, NEON], ids=lambda each: each.name)
@pytest.mark.parametrize("kind", WEIGHT_TYPES.values(), ids=WEIGHT_TYPES)
def test_packed_weights_are_hardly_larger_than_stored(instruction_set, kind):
    in_file = instruction_set.lanes * kind.nbytes(2048)
    assert PanelLayout(kind, 2048, instruction_set).panel_bytes <= 1.05 * in_file


@pytest.mark.parametrize("target", INSTRUCTION_SETS, ids=lambda each: each.name)
@pytest.mark.parametrize("width", [5, 1027])
def test_softmax_for_sampling(target, width):
    logits = np.round(normal("logits", width) * 4).astype(np.float32)  # with ties
    logits[2] = -np.inf
    expected = logits.copy()
    ours = CompiledSoftmax(width, target)
    peak = logits.max().item()
    assert ours.exponentiate(logits, peak, 0.7) == pytest.approx(
        Softmax().exponentiate(expected, peak, 0.7), rel=1e-5
    )
    assert logits == pytest.approx(expected, rel=1e-5, abs=0)
    for token in range(width):
        assert ours.mass_before(logits, token) == pytest.approx(
            Softmax().mass_before(logits, token), rel=1e-5
        )


@pytest.mark.parametrize("target", INSTRUCTION_SETS, ids=lambda each: each.name)
@pytest.mark.parametrize(("width", "top_p"), [(5, 1), (1027, 0.6)])
def test_compiled_sampling_picks_the_tokens_that_numpy_picks(target, width, top_p):
    logits = np.round(normal("logits", width)).astype(np.float32)  # with ties
    logits[[0, 2, -1]] = -np.inf
    ours = CompiledSoftmax(width, target)

    def tokens(sample):
        uniform = chain([0, 1 - 2**-53], iter(random.Random(0).random, None)).__next__
        return [sample(ours, logits.copy(), logits.max().item(), 0.7, top_p, uniform) for _ in range(300)]

    assert tokens(CompiledSoftmax.sample) == tokens(Softmax.sample)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS, ids=lambda each: each.name)
def test_the_selftest_passes_good_kernels(instruction_set):
    assert selftest.passes_selftest(
        instruction_set, [WEIGHT_TYPES[name] for name in ("BF16", "Q8_0", "Q4_K")], "q8"
    )


@pytest.mark.parametrize("tokens", [4, 2])
def test_the_selftest_finds_one_faulty_tile(tokens):
    def dot(steps, max_weight):
        sums = portable.dot(steps, max_weight)
        return [[each * int(len(row) != tokens) for each in row] for row in sums]

    portable = isa.INSTRUCTION_SETS[-1]
    faulty = replace(portable, tiles={6: 1, 4: 1, 2: 1, 1: 1}, dot=dot)
    assert not selftest.passes_selftest(faulty, [WEIGHT_TYPES["Q4_0"]], "f16")


def test_kernels_that_fail_their_selftest_are_not_used(tiny_llama, monkeypatch, caplog):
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
    assert selftest.choose_instruction_set(plan) is portable
    assert "faulty kernels gave wrong results" in caplog.text
    with pytest.raises(ModelError, match="which has faulty, portable"):
        selftest.choose_instruction_set(plan, "avx2")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's x86 target")
@pytest.mark.parametrize(
    "target", [each for each in isa.INSTRUCTION_SETS if "avx" in each.name], ids=lambda each: each.name
)
def test_every_x86_instruction_set_compiles(target):
    b = PlanBuilder()
    x = rows(b, "x", 256)
    for name in ("F16", "Q8_0", "Q4_0", "Q6_K", "IQ4_XS"):  # between them, every operation of a set
        x = b.linear(x, stored(name, WEIGHT_TYPES[name], 256, 256))
    x = b.attention(x, x, x, 64, 1.0, kv_type="int8")
    b.select_rows(b.attention(x, x, x, 64, 1.0))
    with closing(CpuBackend(b.finish(160), CAPACITY, 1, target)) as backend:
        assert target.name in backend.description


@pytest.mark.parametrize(("width", "threads", "panels"), [(576, 2, 2), (2048, 2, 4), (2048, 32, 2)])
def test_tiles_are_wide_only_where_each_thread_has_jobs_enough(width, threads, panels):
    assert AVX512_VNNI.fitted_to(width, threads).group_panels == panels


@pytest.mark.parametrize(
    "target", [each for each in INSTRUCTION_SETS if each.wide_tiles], ids=lambda each: each.name
)
@pytest.mark.parametrize("name", ["BF16", "Q8_0", "Q4_K", "Q6_K"])
def test_wide_tiles_give_the_bits_of_narrow_ones(target, name):
    b = PlanBuilder()
    b.select_rows(b.linear(rows_exact_in_int8(b, 512), stored("weights", WEIGHT_TYPES[name], 75, 512)))
    wide = target.fitted_to(4096, 1)
    assert wide.group_panels > target.group_panels
    assert np.array_equal(compare(b, wide), compare(b, replace(target, wide_tiles={})))


def test_wide_rows_in_pieces_give_the_bits_of_whole_rows(monkeypatch):
    b = PlanBuilder()
    kind = WEIGHT_TYPES["Q4_0"]
    x = rows(b, "x", 32)
    gate, up = (b.linear(x, stored(name, kind, 2560, 32)) for name in ("gate", "up"))
    activated = b.activation("silu", gate, up)
    last_columns = b.slice_columns(activated, 512, 2048)  # also in two pieces, but cut elsewhere
    sliced = b.linear(last_columns, stored("sliced", kind, 8, 2048))
    whole = b.linear(b.activation("relu", activated), stored("whole", kind, 8, 2560))
    b.select_rows(b.add(sliced, whole))
    plan = b.finish(160)
    backend = CpuBackend(plan, CAPACITY, 2)
    cut = [phase for phase in backend._executable.phases if (phase.per_slice, phase.jobs_per_slice) == (1, 2)]
    names = [[call.emit.__name__ for call in phase.calls] for phase in cut]
    assert names == [["activation"], ["quantize"], ["activation", "quantize"]]
    monkeypatch.setattr("octavo.model.backends.cpu.lowering.builder._LEAST_PIECE", 2560)
    assert np.array_equal(run(backend), run(CpuBackend(plan, CAPACITY, 2)))


def test_a_pipelines_stage_with_no_attention_can_take_the_selftest(monkeypatch):
    first = isa.supported()[0]
    unproven = replace(first, proven=False)
    monkeypatch.setattr(isa, "supported", lambda: [unproven, first])
    monkeypatch.setattr(selftest, "passes_selftest", lambda *_: True)
    b = PlanBuilder()
    b.select_rows(rows(b, "x", 32))
    assert selftest.choose_instruction_set(b.finish(16)) is unproven


def test_a_decode_that_keeps_its_batch_gives_the_same_bits_and_is_still_checked(tiny_llama):
    plan = select_rows_early(load_model(str(tiny_llama)).plan)
    tokens = tiny.tokens(41)
    pages = [5, 2, 7]
    with closing(CpuBackend(plan, replace(CAPACITY, context=41, states=0), 2)) as backend:
        expected = backend.forward([Chunk(tokens, 0, [0, 1, 3], 41)]).copy()
        for position, token in enumerate(tokens):
            if position == 20:  # its page moves, and the caller's table is changed in place
                backend.write_slot("full", 9, backend.read_slot("full", 2))
                backend.write_slot("full", 2, backend.read_slot("full", 5))
                pages[1] = 9
            if position == 36:
                with pytest.raises(ValueError, match="outside the vocabulary"):
                    backend.forward([Chunk([plan.vocab_size], position, pages, 1)])
            assert np.array_equal(
                backend.forward([Chunk([token], position, pages, 1)])[0], expected[position]
            )
        with pytest.raises(ValueError, match="outside the context"):
            backend.forward([Chunk([1], 41, pages, 1)])
