"""The look-up in a table that is too large to load."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from octavo.model.plan.batch import Batch
from octavo.model.plan.ops.op import Cost, Op, Rows, WeightUse
from octavo.model.weights.tensor import Tensor


@dataclass(frozen=True)
class MappedEmbed(Op):
    """Looks up a row of `table` for each token, as `Embed` does, but leaves the table in its file."""

    table: Tensor
    image_token: int | None = None  # if it is set, an image's tokens all take this row

    input_fields = ()
    weight_fields = {"table": WeightUse.MAPPED}
    caches = ()
    rows_independent = False  # the batch has an index for every token
    cost = Cost()

    def indices(self, batch: Batch) -> NDArray[np.int32]:
        """Gives each token's row of the table."""
        if self.image_token is None or not batch.images:
            return batch.tokens
        indices = batch.tokens.copy()
        for part in batch.images:
            indices[part.rows] = self.image_token
        return indices

    def check_sizes(self) -> None:
        assert self.out.rows is Rows.TOKENS and self.out.width == self.table.columns
