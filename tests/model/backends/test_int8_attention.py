"""The int8 KV cache: its accuracy, its ranges, the same bits under any load, and when "auto" chooses it."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from octavo.model.backends.cpu import CpuBackend, selftest
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.errors import ModelError
from octavo.model.plan import int8_attention
from octavo.model.plan.batch import RELEASED, Chunk, first_window_page
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Rope
from octavo.model.plan.passes.kv_type import suits_int8, with_checked_kv_type
from octavo.model.weights.types import F16, Q8_0
from tests.model.backends.test_attention import (
    BIAS,
    EACH_SET,
    FIRST,
    LENGTH,
    PAGES,
    SINKS,
    TOKENS,
    attention,
    two_layers,
)
from tests.support.backends import GuardedMemory, one_sequence
from tests.support.ops import CAPACITY, VOCABULARY, compare, normal, rows, run, tensor


def of_tables(q, k, v, **options):
    """Builds an attention whose queries, keys and values are given for each position."""
    b = PlanBuilder()
    b.select_rows(
        b.attention(*(b.embed(tensor(each), "positions") for each in (q, k, v)), 64, 0.125, **options)
    )
    return b


def test_it_is_close_to_float32_even_with_an_outlier_in_every_key_and_value():
    q, k, v = (normal(name, 160, 64) for name in "qkv")
    k[:, 5] = v[:, 9] = 20
    plan = of_tables(q, k, v).finish(160)
    exact, rounded = (run(ReferenceBackend(plan.with_kv_type(each), CAPACITY)) for each in ("f32", "int8"))
    assert 1e-3 < np.delete(rounded - exact, 9, axis=1).std() < 0.015


@pytest.mark.parametrize(
    "options",
    [{"size": 512, "window": 40, "sinks": SINKS}, {"size": 16, "causal": False, "position_bias": BIAS}],
    ids=lambda options: "-".join(options),
)
def test_options_match_the_reference(options):
    compare(attention(**options), FIRST, kv_type="int8")


@EACH_SET
def test_no_sum_overflows_when_every_byte_is_at_its_limit(isa):
    """Once rotated, a head has one magnitude throughout. Equal keys make all the probs equal too."""
    ones = int8_attention.rotate(np.ones((160, 64), np.float32))
    signs = np.sign(normal("signs", 160, 1))
    keys = ones * np.where(np.arange(160)[:, None] < 70, 1, signs) / 8
    compare(of_tables(ones, keys, ones * signs), isa, kv_type="int8")


@pytest.mark.parametrize(("where", "spoiled"), [(0, [20]), (1, range(20, 29)), (2, range(20, 29))], ids=str)
def test_a_fault_shows_in_just_the_tokens_that_see_it(where, spoiled):
    tables = [normal(name, 160, 64) for name in "qkv"]
    tables[where][20, 7] = np.nan
    finite = np.isfinite(compare(of_tables(*tables, window=9), FIRST, kv_type="int8")[:139]).all(axis=1)
    assert np.flatnonzero(~finite).tolist() == list(spoiled)


@EACH_SET
@pytest.mark.parametrize("window", [None, 150])
def test_any_chunks_give_the_same_bits_and_pages_whatever_the_pages_held(isa, window):
    plan = attention(64, window=window, sinks=SINKS).finish(LENGTH).with_kv_type("int8")
    capacity = replace(one_sequence(LENGTH), window=window, window_pages=len(PAGES))
    kind = "window" if window else "full"
    with closing(CpuBackend(plan, capacity, 3, isa, GuardedMemory())) as backend:
        expected = backend.forward([Chunk(TOKENS, 0, PAGES, LENGTH, window_pages=PAGES)]).copy()
        pages = [backend.read_slot(kind, page) for page in PAGES]
        garbage = b"\xff" * len(pages[0])
        for page in PAGES:
            backend.write_slot(kind, page, garbage)
        ends = [1, 3, 17, 127, 128, 129, 181, 254, 259, 323, 331, 399, 400]
        for start, stop in zip([0, *ends], ends, strict=False):
            first = first_window_page(start, window) if window else 0
            for page in range(first):
                backend.write_slot(kind, page, garbage)
            kept = [RELEASED] * first + list(PAGES[first:])
            chunk = Chunk(TOKENS[start:stop], start, PAGES, stop - start, window_pages=kept)
            assert np.array_equal(backend.forward([chunk]), expected[start:stop])
        assert [backend.read_slot(kind, page) for page in PAGES[first:]] == pages[first:]


def test_shared_pages_give_what_a_copy_of_them_would():
    def outputs(shared):
        plan = two_layers(shared, 150, size=32).with_kv_type("int8")
        with closing(CpuBackend(plan, one_sequence(LENGTH), 2, FIRST, GuardedMemory())) as backend:
            return backend.forward([Chunk(TOKENS, 0, PAGES, 3)]).copy()

    assert np.array_equal(outputs(shared=True), outputs(shared=False))


def test_a_dot_product_that_is_unproven_and_skips_steps_is_not_used_for_int8(monkeypatch):
    good = replace(FIRST, proven=False)
    faulty = replace(good, unsigned_dot=lambda sums, steps: good.unsigned_dot(sums, list(steps)[:2]))
    monkeypatch.setattr(selftest.isa, "supported", lambda: [faulty, good, FIRST])
    assert selftest.choose_instruction_set(attention(64).finish(16).with_kv_type("int8")) is good


def test_a_head_that_cannot_be_rotated_is_refused():
    with pytest.raises(ModelError, match=r"--kv-cache-dtype int8.*head size 24"):
        with_checked_kv_type(attention(24).finish(16), "int8")


def projected(size=64, kind=Q8_0, bias=False, normed=False, causal=True):
    b = PlanBuilder()
    x = rows(b, "x", size)
    k = b.linear(x, tensor(normal("k", size, size), kind), tensor(normal("bias", size)) if bias else None)
    if normed:
        k = b.norm(k, tensor(normal("norm", size)), None, 0.01, centered=False)
    k = b.rotary(k, size, Rope(0.7 ** np.arange(8)))
    hidden = b.select_rows(b.attention(x, k, x, size, 0.1, causal=causal))
    b.linear(hidden, tensor(normal("head", VOCABULARY, size)))
    return b.finish(16, hidden)


@pytest.mark.parametrize(
    "change", [{"size": 96}, {"kind": F16}, {"bias": True}, {"normed": True}, {"causal": False}], ids=str
)
def test_only_plain_quantized_keys_suit_int8(change):
    assert suits_int8(projected())
    assert not suits_int8(projected(**change))
