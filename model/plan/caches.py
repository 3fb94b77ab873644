"""What ops keep from one step to the next.

A cache lies in slots. A slot of keys and values is a page of PAGE_SIZE positions, and a slot of a recurrent
cache is one sequence's state. All the caches of one kind number their slots alike, so the scheduler lends
slots by kind, and never knows a layer.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from octavo.model.plan.kv_types import KvType, head_bytes

PAGE_SIZE = 16  # tokens in a KV page, which vLLM calls a block

# "full" keeps a page for every position, "window" only the pages that a sliding window reaches, and
# "recurrent" one state that stands for all the positions so far.
CacheKind: TypeAlias = Literal["full", "window", "recurrent"]


@dataclass(frozen=True)
class KvCache:
    """A key and a value for each position of a sequence, in pages."""

    kv_heads: int
    head_size: int
    kv_type: KvType
    window: int | None = None  # if a query reads only this many of the latest positions, its own among them

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * head_bytes(self.kv_type, self.head_size)

    @property
    def slot_bytes(self) -> int:
        return PAGE_SIZE * self.bytes_per_token


@dataclass(frozen=True)
class StateCache:
    """A recurrent state: so many float32 for each sequence, which are zeros before its first token."""

    floats: int

    @property
    def slot_bytes(self) -> int:
        return 4 * self.floats


Cache: TypeAlias = KvCache | StateCache
