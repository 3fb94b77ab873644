"""One rank's shard of a plan. Every rank works out its own, and their collective ops then match."""

from dataclasses import dataclass, replace

from octavo.model.distributed import pipeline, tensor_parallel
from octavo.model.errors import ModelError
from octavo.model.plan import Plan
from octavo.model.plan.batch import Chunk
from octavo.model.plan.ops import unsupported_op
from octavo.model.plan.options import refuse_other_options
from octavo.model.plan.passes.select_rows import select_rows_early


@dataclass(frozen=True)
class Layout:
    """The tensor-parallel and pipeline-parallel sizes.

    Ranks are numbered stage by stage, so that those which talk most are neighbours.
    """

    tensor: int = 1
    pipeline: int = 1

    @property
    def size(self) -> int:
        return self.tensor * self.pipeline


@dataclass(frozen=True)
class Shard:
    plan: Plan  # on rank 0, its output and hidden states are the whole model's
    # The tokens that it embeds, if not all. One more row, of zeros, stands for the rest.
    vocabulary: range | None

    def local_chunk(self, chunk: Chunk) -> Chunk:
        """Renumbers a chunk's tokens as rows of this shard's embedding."""
        if (held := self.vocabulary) is None:
            return chunk
        rows = [token - held.start if token in held else len(held) for token in chunk.tokens]
        return chunk._replace(tokens=rows)


def check_layout(plan: Plan, layout: Layout) -> None:
    """Raises ModelError if the plan has an op that cannot be split in this way, or has too few parts."""
    if layout.tensor > 1:
        for op in filter(tensor_parallel.supports, plan.ops):
            refuse_other_options(f"--tensor-parallel-size {layout.tensor}", op, tensor_parallel.OPTIONS)
    splits = [
        ("--tensor-parallel-size", layout.tensor, tensor_parallel.supports, tensor_parallel.max_ranks),
        ("--pipeline-parallel-size", layout.pipeline, pipeline.supports, pipeline.max_ranks),
    ]
    for flag, size, supports, max_ranks in splits:
        if size == 1:
            continue
        for op in plan.ops:
            if not supports(op):
                raise unsupported_op(f"{flag} {size}", op)
        limit, parts = max_ranks(plan)
        if size > limit:
            ways = f"{limit} ways" if limit > 1 else "1 way"
            sizes = f"sizes 1 to {limit} work" if limit > 1 else "only size 1 works"
            raise ModelError(f"{flag} {size}", f"unsupported: {parts} split {ways} at most, so {sizes}")


def shard_of(plan: Plan, layout: Layout, rank: int) -> Shard:
    check_layout(plan, layout)
    plan = select_rows_early(plan)
    stage, tp_rank = divmod(rank, layout.tensor)
    shard = Shard(plan, None)
    if layout.tensor > 1:
        group = tuple(range(stage * layout.tensor, (stage + 1) * layout.tensor))
        shard = Shard(*tensor_parallel.split(plan, group, tp_rank))
    if layout.pipeline > 1:
        # From the unsplit plan, so that all the ranks of a stage choose the same layers.
        first_layers = pipeline.partition_layers(plan, layout.pipeline)
        ring = tuple(range(tp_rank, layout.size, layout.tensor))
        shard = replace(shard, plan=pipeline.stage_plan(shard.plan, first_layers, ring, stage))
    return shard
