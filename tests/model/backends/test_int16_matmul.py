"""The cpu back end's matmul in 16-bit integers, which an encoder's float weights get by default."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from octavo.model.backends.cpu import CpuBackend, isa
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.loader import load_model
from octavo.model.plan.batch import Chunk
from octavo.model.plan.builder import PlanBuilder
from octavo.model.weights.types import F16
from tests.support import tiny
from tests.support.backends import GuardedMemory
from tests.support.ops import CAPACITY, VOCABULARY, normal, rows, run, tensor

WITH_INT16 = [each for each in isa.supported() if each.add_int16_products]
on_each_set = pytest.mark.parametrize("target", WITH_INT16, ids=[each.name for each in WITH_INT16])


def plan_of(b):
    return replace(b.finish(CAPACITY.context), allows_int16=True)


def errors(b, target):
    """Gives each output's error, as a part of the root mean square of its row."""
    memory = GuardedMemory()
    expected = run(ReferenceBackend(plan_of(b), CAPACITY)).astype(np.float64)
    actual = run(CpuBackend(plan_of(b), CAPACITY, 2, target, memory))
    assert memory.intact()
    assert np.array_equal(np.isfinite(actual), np.isfinite(expected))
    finite = np.isfinite(expected).all(axis=1)
    sizes = np.sqrt(np.mean(expected[finite] ** 2, axis=1, keepdims=True))
    return np.abs(actual[finite] - expected[finite]) / np.maximum(sizes, 1e-30)


@on_each_set
def test_it_is_as_close_as_rounding_to_16_bits_allows(target):
    """Each operand is off by 1e-4 of a typical element. The second matmul's rows are rounded in pieces."""
    b = PlanBuilder()
    x = b.embed(tensor(normal("x", VOCABULARY, 256) * 10.0 ** np.linspace(-6, 6, VOCABULARY)[:, None]))
    wide = b.linear(x, tensor(normal("wide", 3200, 256), F16))
    first = b.linear(wide, tensor(normal("first", 75, 3200)), tensor(normal("bias", 75)))
    b.select_rows(b.add(first, b.linear(wide, tensor(normal("second", 75, 3200)))))
    assert 1.5e-4 < np.sqrt(np.mean(errors(b, target) ** 2)) < 2.5e-4


@on_each_set
def test_no_sum_overflows_and_a_fault_stays_in_its_row(target):
    """A sum is largest when a row meets itself, and an integer when its block has nothing else."""
    values = normal("x", VOCABULARY, 128)
    values[:6] = [np.ones(128), -np.ones(128), np.eye(128)[5], -np.eye(128)[5], np.zeros(128), np.ones(128)]
    inputs = values.copy()
    inputs[6:9, 77] = np.nan, np.inf, -np.inf
    b = PlanBuilder()
    b.select_rows(b.linear(b.embed(tensor(inputs)), tensor(values)))
    with np.errstate(invalid="ignore"):
        assert errors(b, target).max() < 1e-3


@on_each_set
def test_a_row_has_the_same_bits_in_any_tile(target):
    b = PlanBuilder()
    b.select_rows(b.linear(rows(b, "x", 256), tensor(normal("weight", 40, 256)), tensor(normal("bias", 40))))
    tokens = [number % VOCABULARY for number in range(157)]
    with closing(CpuBackend(plan_of(b), CAPACITY, 2, target)) as backend:
        assert backend.description.endswith("matmuls in int16")
        whole = backend.forward([Chunk(tokens, 0, range(10), 157)]).copy()
        for count in (1, 4, 17):
            assert np.array_equal(backend.forward([Chunk(tokens[-count:], 0, [0, 1], count)]), whole[-count:])


def test_sensitive_weights_and_other_widths_stay_in_float():
    b = PlanBuilder()
    x = b.linear(rows(b, "x", 128), tensor(normal("sensitive", 160, 128)), sensitive=True)
    b.select_rows(b.linear(x, tensor(normal("odd", 32, 160))))
    assert errors(b, isa.supported()[0]).max() < 1e-5


@pytest.mark.parametrize(
    ("case", "quantization", "allowed"),
    [("bert", "auto", True), ("bert", "none", False), ("llama", "auto", False)],
)
def test_only_an_encoder_with_default_settings_allows_it(tmp_path, case, quantization, allowed):
    tiny.write_model(tmp_path, case)
    assert load_model(str(tmp_path), quantization).plan.allows_int16 is allowed
