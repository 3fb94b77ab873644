"""The images in a batch: which rows they are, and the positions that they give to the rows around them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.model.weights.types import Floats

TIME, ROW, COLUMN = range(3)  # the axes of a token's RoPE position


class ImageSpan(NamedTuple):
    """Consecutive tokens that are a grid of an image, row by row. Their embeddings come from a tower.

    A tower's own input is a span too, with a patch of pixels for each token.
    """

    start: int  # the first token's position in its sequence
    height: int  # in tokens
    width: int
    rows: Floats | None = None  # [height * width, columns]; only a chunk that overlaps the span needs them

    @property
    def stop(self) -> int:
        return self.start + self.height * self.width


class SpanPart(NamedTuple):
    """The tokens of a span that are in a batch."""

    span: ImageSpan
    rows: slice  # of the batch
    values: Floats  # the span's rows for those


def rope_positions(images: Sequence[ImageSpan], start: int, end: int) -> NDArray[np.int64]:
    """Gives a sequence's tokens from `start` to `end` their positions for M-RoPE: [tokens, 3].

    Text has one position on all three axes. An image's tokens share their time, and count their row and
    column from it. The text after an image resumes past the largest of those, and so lags behind its place in
    the cache.
    """
    positions = np.arange(start, end)[:, None].repeat(3, axis=1)
    lag = 0
    for span in images:
        if span.start >= end:
            break
        first, stop = max(span.start, start), min(span.stop, end)
        if first < stop:
            row, column = np.divmod(np.arange(first, stop) - span.start, span.width)
            positions[first - start : stop - start] = span.start - lag + np.stack([0 * row, row, column], 1)
        saved = span.height * span.width - max(span.height, span.width)
        positions[max(span.stop - start, 0) :] -= saved
        lag += saved
    return positions
