"""The look-up in a table that is too large to load."""

from dataclasses import dataclass

from octavo.model.plan.ops.op import Cost, Op, Rows, WeightUse
from octavo.model.weights.tensor import Tensor


@dataclass(frozen=True)
class MappedEmbed(Op):
    """Looks up a row of `table` for each token, as `Embed` does, but leaves the table in its file."""

    table: Tensor

    input_fields = ()
    weight_fields = {"table": WeightUse.MAPPED}
    caches = ()
    rows_independent = False  # the batch has an index for every token
    cost = Cost()

    def check_sizes(self) -> None:
        assert self.out.rows is Rows.TOKENS and self.out.width == self.table.columns
