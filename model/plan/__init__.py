"""A model as a list of coarse ops. It is all that passes between a family and a back end."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from octavo.model.plan.caches import Cache, KvCache
from octavo.model.plan.head import Head
from octavo.model.plan.kv_types import KvType
from octavo.model.plan.ops import Attention, Buffer, Op, WeightUse
from octavo.model.weights.tensor import Tensor


@dataclass(frozen=True)
class Plan:
    """The ops of one forward pass, in the order in which they run."""

    ops: tuple[Op, ...]
    context_length: int
    hidden: Buffer  # the final hidden states, from which a text's embedding is pooled
    # Back ends do not run these. They are for a text's pooled hidden states.
    embedding_head: Head | None = None
    label_head: Head | None = None
    allows_int16: bool = False  # whether a back end may round the float matmuls' operands to 16-bit integers

    @property
    def output(self) -> Buffer:
        """The logits of the next token, or of a classifier's labels. With no head, it is `hidden`."""
        return self.ops[-1].out

    @cached_property
    def causal(self) -> bool:
        return all(op.causal for op in self.attentions())

    @property
    def generates(self) -> bool:
        return self.causal and self.output is not self.hidden

    @property
    def embedding_width(self) -> int:
        return (self.embedding_head.output if self.embedding_head else self.hidden).width

    @property
    def vocab_size(self) -> int:
        """How many token ids the plan can embed. A shard that embeds no tokens takes any id."""
        tables = [table for op in self.ops for table in op.weights_for(WeightUse.TOKEN_EMBEDDING)]
        return min((table.rows for table in tables + self.mapped_tensors()), default=2**31)

    @property
    def caches(self) -> list[Cache]:
        return [cache for op in self.ops for cache in op.caches]

    @property
    def kv_bytes_per_token(self) -> int:
        """What a token's keys and values take in all the layers, while every window still reaches it."""
        return sum(cache.bytes_per_token for cache in self.caches if isinstance(cache, KvCache))

    @property
    def doubling_depth(self) -> float:
        """Estimates the position at which attention costs a token as much time as the weights do."""
        per_token = sum(op.cost.per_token for op in self.ops)
        per_key = sum(op.cost.per_key for op in self.ops)
        # A multiply-add takes twice as long in attention as in a matmul, unless both are in integers.
        slowness = 1 if all(op.kv_type == "int8" for op in self.attentions()) else 2
        return per_token / (slowness * per_key) if per_key else math.inf

    def attentions(self) -> list[Attention]:
        return [op for op in self.ops if isinstance(op, Attention)]

    def tensors(self) -> Iterator[Tensor]:
        """Yields each weight once, in the order of first use."""
        return iter(dict.fromkeys(weight for op in self.ops for weight in op.weights))

    def mapped_tensors(self) -> list[Tensor]:
        """Lists the weights that stay in their files, and so take no memory of their own."""
        return list(dict.fromkeys(table for op in self.ops for table in op.weights_for(WeightUse.MAPPED)))

    def resident_tensors(self) -> list[Tensor]:
        """Lists the weights that a back end reads into memory as it starts."""
        mapped = self.mapped_tensors()
        return [tensor for tensor in self.tensors() if tensor not in mapped]

    def last_reads(self) -> dict[Op, list[Buffer]]:
        """Lists for each op the inputs that it frees: those that neither a later op nor the caller needs."""
        last_reader = {buffer: op for op in self.ops for buffer in op.inputs}
        return {
            op: [buffer for buffer in op.inputs if last_reader[buffer] is op and buffer is not self.hidden]
            for op in self.ops
        }

    def with_kv_type(self, kv_type: KvType) -> "Plan":
        return replace(self, ops=tuple(op.with_kv_type(kv_type) for op in self.ops))

    def with_tensors(self, changes: Mapping[Tensor, Tensor]) -> "Plan":
        return replace(self, ops=tuple(op.with_weights(changes) for op in self.ops))
