"""One rank's share of a plan. Every rank works out its own, and their collective ops then match."""

from dataclasses import dataclass, replace

from octavo.model.distributed import pipeline, tensor_parallel
from octavo.model.errors import ModelError
from octavo.model.plan import Plan
from octavo.model.plan.batch import Chunk
from octavo.model.plan.passes.select_rows import select_rows_early


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered stage by stage, so that those which talk most are neighbours."""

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

    def own(self, chunk: Chunk) -> Chunk:
        if (held := self.vocabulary) is None:
            return chunk
        return chunk._replace(tokens=[t - held.start if t in held else len(held) for t in chunk.tokens])


def check_layout(plan: Plan, layout: Layout) -> None:
    limits = [
        ("--tensor-parallel-size", layout.tensor, *tensor_parallel.most_ranks(plan)),
        ("--pipeline-parallel-size", layout.pipeline, len(plan.attentions()), "its layers"),
    ]
    for flag, size, most, parts in limits:
        if size > most:
            sizes = f"sizes 1 to {most} work" if most > 1 else "only size 1 works"
            raise ModelError(
                f"{flag} {size}",
                f"unsupported: {parts} split {most} way{'s' * (most > 1)} at most, so {sizes}",
            )


def shard_of(plan: Plan, layout: Layout, rank: int) -> Shard:
    check_layout(plan, layout)
    plan, (stage, place) = select_rows_early(plan), divmod(rank, layout.tensor)
    shard, firsts = Shard(plan, None), pipeline.first_layers(plan, layout.pipeline)
    if layout.tensor > 1:
        group = tuple(range(rank - place, rank - place + layout.tensor))
        shard = Shard(*tensor_parallel.split(plan, group, place))
    if layout.pipeline > 1:
        ring = tuple(range(place, layout.size, layout.tensor))
        shard = replace(shard, plan=pipeline.stage(shard.plan, firsts, ring, stage))
    return shard
