"""What ops keep from one step to the next."""

from dataclasses import dataclass
from typing import Protocol

from octavo.model.plan.kv_types import KvType, head_bytes


class Cache(Protocol):
    """Describes a cache, so that it can be sized before it exists. A back end holds the contents."""

    @property
    def bytes_per_token(self) -> int: ...


@dataclass(frozen=True)
class KvCache:
    """A key and a value for every position of a sequence, in pages."""

    kv_heads: int
    head_size: int
    kv_type: KvType

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * head_bytes(self.kv_type, self.head_size)
