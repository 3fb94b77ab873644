"""Arm's i8mm. It differs from NEON only in the slabs of a matmul, so `test_ops` leaves it to this file."""

from contextlib import closing, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from octavo.model.backends import selftest
from octavo.model.backends.cpu import CpuBackend, isa
from octavo.model.backends.cpu.isa.i8mm import I8MM
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.weights.types import WEIGHT_TYPES
from tests.support import arm


@pytest.mark.slow
def test_each_tile_matches_the_reference_and_a_single_row(tmp_path, monkeypatch):
    is_native = I8MM in isa.supported()
    if arm.MISSING and not is_native:
        pytest.skip(f"needs {' and '.join(arm.MISSING)}")
    # Between them: bytes, quads out of order, offsets, and sub-blocks of 16.
    plan = selftest.plan_for([WEIGHT_TYPES[name] for name in ("Q8_0", "Q4_1", "Q6_K")], "f16")
    expected = ReferenceBackend(plan, selftest.CAPACITY).forward(selftest.last_rows(selftest.ROWS))
    with (
        nullcontext() if is_native else arm.emulating(tmp_path, monkeypatch) as memory,
        closing(CpuBackend(plan, selftest.CAPACITY, 1, I8MM, memory)) as backend,
    ):
        logits = backend.forward(selftest.last_rows(selftest.ROWS)).copy()
        np.testing.assert_allclose(logits, expected, atol=1e-3)
        for rows in (1, 9, 10, 11):  # the first needs no slab, and the others end in smaller tiles
            assert np.array_equal(backend.forward(selftest.last_rows(rows)), logits[-rows:])


@pytest.mark.parametrize(
    ("system", "hwcap", "hwcap2", "names"),
    [
        pytest.param("Linux", 0xDFFFFFFF, 0x1F201, ["i8mm", "neon", "portable"], id="with i8mm"),
        pytest.param("Linux", 0x10119FFF, 0, ["neon", "portable"], id="with the dot product"),
        pytest.param("Linux", 0x887, 0, ["portable"], id="with neither"),
        pytest.param("Darwin", 0, 0, ["neon", "portable"], id="macOS"),
    ],
)
def test_the_features_of_arm_cpus(system, hwcap, hwcap2, names, monkeypatch):
    libc = SimpleNamespace(getauxval={16: hwcap, 26: hwcap2}.get)
    monkeypatch.setattr(isa, "ctypes", SimpleNamespace(CDLL=lambda _: libc))
    monkeypatch.setattr(isa, "platform", SimpleNamespace(machine=lambda: "aarch64", system=lambda: system))
    assert [each.name for each in isa.supported()] == names
