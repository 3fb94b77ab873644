"""Attention's sinks, two-sided windows, position biases and shared pages, and what a window leaves unread."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from octavo.model.backends.cpu import CpuBackend
from octavo.model.backends.cpu.lowering import attention_groups
from octavo.model.backends.cpu.lowering.attention_groups import Group
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.plan.batch import RELEASED, Chunk, first_window_page
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Rope, Rows, SharedAttention
from octavo.model.plan.passes.select_rows import select_rows_early
from tests.support.backends import INSTRUCTION_SETS, GuardedMemory, one_sequence
from tests.support.ops import VOCABULARY, compare, normal, rows, tensor
from tests.support.tiny import seeded

LENGTH = 400
TOKENS = seeded("tokens").randint(0, VOCABULARY, LENGTH).tolist()
PAGES = range(LENGTH // 16)
SINKS = tensor(np.array([-100, 0.5, 3, 100]))
BIAS = tensor(normal("bias", 4, 41) * 2)
FIRST, *OTHERS = INSTRUCTION_SETS
EACH_SET = pytest.mark.parametrize(
    "isa", [FIRST, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)], ids=lambda isa: isa.name
)


def attention(size=24, **options):
    """Builds one attention of four heads, which share two KV heads."""
    b = PlanBuilder()
    q = rows(b, "q", 4 * size, 3)
    b.select_rows(b.attention(q, rows(b, "k", 2 * size), rows(b, "v", 2 * size), size, 0.2, **options))
    return b


@EACH_SET
@pytest.mark.parametrize(
    "options",
    [
        {"window": 30, "causal": False, "sinks": SINKS},
        {"causal": False, "position_bias": BIAS},
        {"size": 512, "window": 40},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_match_the_reference(isa, options):
    compare(attention(**options), isa, 3e-5 if "size" in options else 1e-5)


def test_a_window_on_both_sides_averages_the_positions_within_it():
    b = PlanBuilder()
    zeros = rows(b, "zeros", 20, 0)
    b.select_rows(
        b.attention(zeros, zeros, b.embed(tensor(np.eye(20)), "positions"), 20, 1, window=4, causal=False)
    )
    probs = ReferenceBackend(b.finish(20), one_sequence(20)).forward([Chunk([0] * 20, 0, [0, 1], 20)])
    assert np.flatnonzero(probs[1]).tolist() == [0, 1, 2, 3, 4]
    assert np.flatnonzero(probs[17]).tolist() == [14, 15, 16, 17, 18, 19]


@EACH_SET
def test_any_chunk_gives_the_same_bits_from_its_window_alone(isa):
    """The pages before the window are released. A few rows have their keys split among the threads."""
    window = 150
    plan = attention(window=window, sinks=SINKS, position_bias=BIAS).finish(LENGTH)
    capacity = replace(one_sequence(LENGTH), window=window, window_pages=len(PAGES))
    whole = Chunk(TOKENS, 0, PAGES, LENGTH, window_pages=PAGES)
    with closing(CpuBackend(plan, capacity, 3, isa, GuardedMemory())) as backend:
        expected = backend.forward([whole]).copy()
        assert expected == pytest.approx(ReferenceBackend(plan, capacity).forward([whole]), abs=1e-5)
        for start, stop in [(128, 129), (181, 230), (274, 279), (323, 331), (399, 400)]:
            first = first_window_page(start, window)
            for page in range(first):
                garbage = b"\xff" * len(backend.read_slot("window", page))
                backend.write_slot("window", page, garbage)
            kept = [RELEASED] * first + list(PAGES[first:])
            chunk = Chunk(TOKENS[start:stop], start, PAGES, stop - start, window_pages=kept)
            assert np.array_equal(backend.forward([chunk]), expected[start:stop])


def two_layers(shared, window, size=24):
    """Builds two attentions over the same keys and values. The second stores them again, or shares them."""
    b = PlanBuilder()
    k = rows(b, "k", 2 * size)
    v = rows(b, "v", 2 * size)
    first = b.attention(rows(b, "q", 4 * size, 3), k, v, size, 0.2, window=window)
    q = b.rotary(b.scale(first, 5), size, Rope(0.7 ** np.arange(12)))
    if shared:
        b.select_rows(b.append(SharedAttention(b.like(q, "shared"), q, first.name)))
    else:
        b.select_rows(b.attention(q, k, v, size, 0.2, window=window))
    return select_rows_early(b.finish(LENGTH))


def test_shared_pages_are_counted_once_and_read_for_output_rows_only():
    plan = two_layers(shared=True, window=None)
    assert 2 * plan.kv_bytes_per_token == two_layers(shared=False, window=None).kv_bytes_per_token
    assert [op.out.rows for op in plan.ops[-3:]] == [Rows.OUTPUTS] * 3


@pytest.mark.parametrize(("backend", "window"), [("numpy", None), ("numpy", 150), ("cpu", 150)])
def test_shared_pages_give_what_a_copy_of_them_would(backend, window):
    """Steps want no outputs, a few (whose keys are split among threads), and more than one job takes."""
    capacity = replace(one_sequence(LENGTH), sequences=3, pages=75, window=window, window_pages=75)
    steps = [[(0, 0, 200, 0)], [(1, 0, 20, 0), (0, 200, 300, 2), (2, 0, 9, 1)]]
    steps += [[(2, 9, 10, 1), (0, 300, 400, 70), (1, 20, 30, 0)]]

    def outputs(plan):
        is_cpu = backend == "cpu"
        started = (
            CpuBackend(plan, capacity, 3, FIRST, GuardedMemory())
            if is_cpu
            else ReferenceBackend(plan, capacity)
        )
        with closing(started):
            for step in steps:
                chunks = []
                for sequence, start, stop, wanted in step:
                    pages = range(sequence, 75, 3)
                    chunks.append(Chunk(TOKENS[start:stop], start, pages, wanted, window_pages=pages[::-1]))
                yield from started.forward(chunks).copy()

    expected = np.array(list(outputs(two_layers(shared=False, window=window))))
    assert expected.shape == (74, 96)
    actual = np.array(list(outputs(two_layers(shared=True, window=window))))
    assert np.abs(actual - expected).max() <= (0 if backend == "cpu" else 1e-5)


@pytest.mark.parametrize(("kv_type", "shared_layer"), [("f16", False), ("int8", True)])
def test_sequences_that_share_pages_read_them_together_with_the_same_bits(kv_type, shared_layer, monkeypatch):
    """A sequence is (the pages that it shares with the first, where its chunk starts, its rows)."""
    sequences = [
        (25, 399, 1),
        (0, 140, 1),
        (17, 300, 3),
        (16, 256, 1),
        (9, 270, 2),
        (8, 150, 30),
        (7, 127, 2),
    ]
    plan = two_layers(shared_layer, None, size=32).with_kv_type(kv_type)
    capacity = replace(one_sequence(LENGTH), sequences=len(sequences), pages=25 * len(sequences))
    groups = []
    monkeypatch.setattr(attention_groups, "Group", lambda *fields: groups.append(fields) or Group(*fields))
    chunks = []
    alone = []
    with closing(CpuBackend(plan, capacity, 1, FIRST, GuardedMemory())) as backend:
        for number, (shared, start, count) in enumerate(sequences):
            pages = [*PAGES[:shared], *range(25 * number + shared, 25 * number + 25)]
            tokens = TOKENS[: 16 * shared] + seeded(str(number)).randint(0, VOCABULARY, LENGTH).tolist()
            alone.append(backend.forward([Chunk(tokens[: start + count], 0, pages, min(count, 2))]).copy())
            chunks.append(Chunk(tokens[start : start + count], start, pages, min(count, 2)))
        assert np.array_equal(backend.forward(chunks), np.concatenate(alone))
        assert ([0, 2, 3, 4, 5, 6, 7], 1) in [(sorted(rows), blocks) for rows, blocks in groups]
        assert np.array_equal(
            backend.forward([chunks[0], *chunks[2:4]]), np.concatenate([alone[0], *alone[2:4]])
        )
        assert groups[-1][1] == 2
