"""A model as a list of coarse ops: all that passes between an architecture and a back end."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from octavo.model.plan.kv_types import KvType, head_bytes
from octavo.model.plan.ops import Attention, Buffer, Embed, Op, inputs_of
from octavo.model.weights.tensor import Tensor


@dataclass(frozen=True)
class Plan:
    ops: tuple[Op, ...]
    context_length: int
    hidden: Buffer  # what a text's embedding is pooled from

    @property
    def output(self) -> Buffer:
        """Logits: of the next token, or of a classifier's labels. With no head, it ends at `hidden`."""
        return self.ops[-1].out

    @property
    def causal(self) -> bool:
        return all(op.causal for op in self.attentions())

    @property
    def generates(self) -> bool:
        return self.causal and self.output is not self.hidden

    @property
    def vocab_size(self) -> int:
        """A shard that embeds no tokens takes any."""
        tables = (op.table for op in self.ops if isinstance(op, Embed) and op.index == "tokens")
        return min((table.rows for table in tables), default=2**31)

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(2 * op.kv_heads * head_bytes(op.kv_type, op.head_size) for op in self.attentions())

    @property
    def doubling_depth(self) -> float:
        """Estimates the position at which attention costs a token as much time as the weights do."""
        per_token = sum(op.cost.per_token for op in self.ops)
        per_key = sum(op.cost.per_key for op in self.ops)
        # A multiply-add takes twice as long in attention as in a matmul.
        return per_token / (2 * per_key) if per_key else math.inf

    def attentions(self) -> list[Attention]:
        return [op for op in self.ops if isinstance(op, Attention)]

    def with_kv_type(self, kind: KvType) -> "Plan":
        ops = tuple(replace(op, kv_type=kind) if isinstance(op, Attention) else op for op in self.ops)
        return replace(self, ops=ops)

    def last_reads(self) -> dict[Op, list[Buffer]]:
        """For each op, the inputs that neither a later op nor the caller needs."""
        last = {buffer: op for op in self.ops for buffer in inputs_of(op)}
        return {op: [b for b in inputs_of(op) if last[b] is op and b is not self.hidden] for op in self.ops}

    def with_tensors(self, changes: Mapping[Tensor, Tensor]) -> "Plan":
        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return changes.get(value, value) if isinstance(value, Tensor) else value

        ops = (replace(op, **{name: changed(value) for name, value in vars(op).items()}) for op in self.ops)
        return replace(self, ops=tuple(ops))

    def tensors(self) -> Iterator[Tensor]:
        """Each weight, once."""
        fields = (value for op in self.ops for value in vars(op).values())
        values = (value for field in fields for value in (field if isinstance(field, tuple) else [field]))
        return iter(dict.fromkeys(value for value in values if isinstance(value, Tensor)))
