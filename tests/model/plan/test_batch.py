"""Native code checks no bounds, so nothing out of range may get past the batch."""

import numpy as np
import pytest

from octavo.model.plan.batch import Batch, Capacity, Chunk, ImageSpan

CAPACITY = Capacity(tokens=20, outputs=3, sequences=2, context=32, pages=4)


def test_chunks_become_flat_arrays():
    batch = Batch.build([Chunk([7, 8], 15, [2, 0, 3], 1), Chunk([9], 0, [1], 1)], 10, CAPACITY)
    assert batch.tokens.tolist() == [7, 8, 9]
    assert batch.positions.tolist() == [15, 16, 0]
    assert batch.pages[batch.tables + batch.positions // 16].tolist() == [2, 0, 1]
    assert batch.output_rows.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("chunks", "problem"),
    [
        ([], "no sequence"),
        ([Chunk([1], 0, [0], 0)] * 3, "too many"),
        ([Chunk([], 0, [0], 0)], "empty"),
        ([Chunk([1], -1, [0], 0)], "outside the context"),
        ([Chunk([1], 32, [0, 1, 2], 0)], "outside the context"),
        ([Chunk([1], 16, [0], 0)], "too short"),
        ([Chunk([1], 0, [0], 2)], "more logits"),
        ([Chunk([1] * 21, 0, [0, 1], 0)], "too many tokens"),
        ([Chunk([1] * 4, 0, [0], 4)], "too many rows"),
        ([Chunk([10], 0, [0], 1)], "vocabulary"),
        ([Chunk([-1], 0, [0], 1)], "vocabulary"),
        ([Chunk([1], 0, [4], 1)], "pool"),
        ([Chunk([1], 0, [-1], 1)], "pool"),
    ],
)
def test_refused(chunks, problem):
    with pytest.raises(ValueError, match=problem):
        Batch.build(chunks, 10, CAPACITY)


@pytest.mark.parametrize(
    ("images", "problem"),
    [
        ([ImageSpan(1, 2, 2)], "lacks its rows"),
        ([ImageSpan(1, 2, 2, np.zeros((3, 8), np.float32))], "lacks its rows"),
        ([ImageSpan(9, 1, 2), ImageSpan(10, 1, 2)], "out of order"),
        ([ImageSpan(9, 0, 2)], "out of order"),
    ],
)
def test_a_span_of_an_image_is_checked(images, problem):
    with pytest.raises(ValueError, match=problem):
        Batch.build([Chunk([1] * 4, 0, [0], 1, images=images)], 9, Capacity(8, 8, 1, 16, 1))
