"""A mapped table gives the rows that a loaded one does, and is not read until a token needs it."""

from contextlib import closing

import numpy as np
import pytest

from octavo.model.errors import ModelError
from octavo.model.loader import start_backend
from octavo.model.plan.batch import Chunk
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import MappedEmbed, Rows
from octavo.model.plan.passes.quantize import quantize
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Q4_0, WEIGHT_TYPES
from tests.support.backends import INSTRUCTION_SETS, one_sequence
from tests.support.ops import VOCABULARY, compare, stored

OFFSET = 5000  # past a page of memory, and not at the start of one


def in_file(path, kind):
    table = stored("table", WEIGHT_TYPES[kind], VOCABULARY, 512)
    path.write_bytes(bytes(OFFSET) + table.read(0, VOCABULARY).tobytes())
    return Tensor.in_file("table", table.type, table.shape, path, OFFSET)


def look_up(table):
    b = PlanBuilder()
    b.select_rows(b.append(MappedEmbed(b.buffer("rows", Rows.TOKENS, table.columns), table)))
    return b


@pytest.mark.parametrize("kind", ["BF16", "Q6_K"])
def test_the_cpu_matches_the_reference(tmp_path, kind):
    compare(look_up(in_file(tmp_path / "table", kind)), INSTRUCTION_SETS[0], 1e-6)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_the_table_stays_in_its_file(tmp_path, backend):
    """A row that is changed on disk after the start shows, and the file's name is no longer needed."""
    path = tmp_path / "table"
    table = in_file(path, "F32")
    expected = table.values()[[36, 0, 1]]
    expected[1] = 0
    plan = quantize(look_up(table).finish(16), Q4_0)
    assert plan.mapped_tensors() == [table]
    assert plan.resident_tensors() == []
    assert plan.vocab_size == VOCABULARY
    with closing(start_backend(backend, plan, one_sequence(16), threads=1)) as started:
        before = started.fingerprint()
        with path.open("r+b") as file:
            file.seek(OFFSET)
            file.write(bytes(4 * 512))
        assert started.fingerprint() != before
        path.unlink()
        assert np.array_equal(started.forward([Chunk([36, 0, 1], 0, [0], 3)]), expected)


def test_a_table_that_is_not_as_a_file_has_it_is_read_by_rows(tmp_path):
    table = in_file(tmp_path / "table", "F32")
    upside_down = table.select(np.arange(VOCABULARY)[::-1])
    assert np.array_equal(upside_down.gatherer()(np.array([0, 5])), table.gatherer()(np.array([36, 31])))


def test_a_file_that_has_shrunk_is_refused(tmp_path):
    table = in_file(tmp_path / "table", "F32")
    (tmp_path / "table").write_bytes(bytes(OFFSET))
    with pytest.raises(ModelError, match="truncated while tensor table"):
        table.gatherer()
