"""The layers that follow pooling. They see one vector for each text, and so are no part of a forward pass."""

from dataclasses import dataclass

from octavo.model.plan.ops import Buffer, Op


@dataclass(frozen=True)
class Head:
    """Rowwise ops that turn a text's pooled hidden states into its embedding, or into its labels' logits."""

    input: Buffer
    ops: tuple[Op, ...]
    pooling: str | None = None  # "mean", "cls" or "last"; None pools as the model's embeddings are pooled

    @property
    def output(self) -> Buffer:
        return self.ops[-1].out
