"""Pools of slots, one for each kind of cache, which share one budget in bytes.

A slot is a KV page (vLLM's block) or a recurrent state. Nothing here knows a sequence.
"""

from collections import OrderedDict
from collections.abc import Callable, Container
from typing import NamedTuple, Protocol

from octavo.model.plan.caches import CacheKind


class SlotStore(Protocol):
    """Keeps the contents of slots beyond the pools, under their keys."""

    bytes_per_step: int  # as many as can be loaded without holding up other sequences for long

    def has(self, kind: CacheKind, key: bytes) -> bool: ...

    def load(self, kind: CacheKind, key: bytes, slot: int) -> bool:
        """Fills the slot. If it cannot, the store no longer has the key."""

    def hold(self, kind: CacheKind, key: bytes, slot: int) -> None:
        """Says that the slot has these contents and is in use, so that it is saved and not evicted."""

    def release(self, kind: CacheKind, key: bytes) -> None:
        """Says that nobody holds the slot any more."""


class Occupancy(NamedTuple):
    """The state of a pool at one moment.

    Slots from `touched` on are free. One below it that is neither held nor free is cached.
    """

    touched: int
    holders: dict[int, int]
    free: list[int]


class MemoryBudget:
    """The bytes that the pools share, and the one order in which their cached slots are evicted.

    Each pool has slots enough to take the whole budget. A slot costs memory only from its first use until
    it is discarded, and the budget discards one kind's slots to make room for another's.
    """

    def __init__(self, size: int, discard: Callable[[CacheKind, int], None]) -> None:
        self.size = size
        self.discard = discard
        self.held = 0  # bytes
        self.resident = 0  # bytes that are held, cached, or free and not discarded
        self.pools: list[SlotPool] = []
        self.cached: OrderedDict[tuple[SlotPool, int], None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return self.size - self.held

    @property
    def cached_bytes(self) -> int:
        return sum(pool.num_cached * pool.slot_bytes for pool in self.pools)

    def make_room(self, pool: "SlotPool") -> None:
        """Frees slots until the pool has a free one, or may bring another into memory."""
        while not pool.has_free and self.resident + pool.slot_bytes > self.size:
            if other := next((each for each in self.pools if each.has_free), None):
                other.discard_free()
            else:
                owner, slot = next(iter(self.cached))
                owner.evict(slot)


class SlotPool:
    """Lends the slots of one kind. A slot is held (once or more), cached (published, not held) or free.

    A slot is published in the prefix cache under a key, and nobody writes to it while it is. It is
    provisional until somebody keeps it: only then is it stored, and safe from `forget`.
    """

    def __init__(
        self, kind: CacheKind, slot_bytes: int, budget: MemoryBudget, store: SlotStore | None
    ) -> None:
        self.kind = kind
        self.slot_bytes = slot_bytes
        self.num_cached = 0
        self._budget = budget
        self._store = store
        self._ref_counts: dict[int, int] = {}  # slot -> how often it is held
        self._free: list[int] = []
        self._discarded: list[int] = []  # free too, and their memory has gone back to the system
        self._untouched = 0  # slots from here on are free too, and have cost no memory yet
        self._slot_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._provisional: set[int] = set()
        budget.pools.append(self)

    @property
    def held(self) -> Container[int]:
        return self._ref_counts

    @property
    def num_held(self) -> int:
        return len(self._ref_counts)

    @property
    def has_free(self) -> bool:
        return bool(self._free)

    def __contains__(self, key: bytes) -> bool:
        return key in self._slot_of

    def __getitem__(self, key: bytes) -> int:
        return self._slot_of[key]

    def is_shared(self, slot: int) -> bool:
        return self._ref_counts[slot] > 1

    def is_published(self, slot: int) -> bool:
        return slot in self._key_of

    def is_stored(self, key: bytes) -> bool:
        return self._store is not None and self._store.has(self.kind, key)

    def occupancy(self) -> Occupancy:
        """Copies the state, from any thread. A slot that changes hands meanwhile may be taken for cached.

        Each copy is atomic. `_untouched` only grows and is read last, so it covers every slot in them.
        """
        holders = self._ref_counts.copy()
        free = self._free + self._discarded
        return Occupancy(self._untouched, holders, free)

    def allocate(self) -> int:
        """Lends a slot to write to. The caller has made sure that its bytes are available."""
        self._budget.make_room(self)
        if self._free:
            return self.acquire(self._free.pop())
        self._budget.resident += self.slot_bytes
        if self._discarded:
            return self.acquire(self._discarded.pop())
        self._untouched += 1
        return self.acquire(self._untouched - 1)

    def acquire(self, slot: int) -> int:
        """Holds a slot once more, and returns it."""
        if slot not in self._ref_counts:
            self._budget.held += self.slot_bytes
            if slot in self._key_of:
                self._uncache(slot)
                self._hold_in_store(slot)
        self._ref_counts[slot] = self._ref_counts.get(slot, 0) + 1
        return slot

    def release(self, slot: int) -> None:
        self._ref_counts[slot] -= 1
        if self._ref_counts[slot]:
            return
        del self._ref_counts[slot]
        self._budget.held -= self.slot_bytes
        if slot in self._key_of:
            self._budget.cached[self, slot] = None
            self.num_cached += 1
            self._release_in_store(slot)
        else:
            self._free.append(slot)

    def publish(self, key: bytes, slot: int) -> int:
        """Publishes a held slot, unless another has the key already. Returns the one that has it."""
        if key not in self._slot_of:
            self._slot_of[key] = slot
            self._key_of[slot] = key
            self._provisional.add(slot)
        return self._slot_of[key]

    def withdraw(self, slot: int) -> None:
        """Takes a held slot out of the prefix cache, so that its one holder may write to it."""
        self._release_in_store(slot)
        self._unpublish(slot)

    def keep(self, key: bytes) -> None:
        """Makes the slot with this key, if there is one, lasting and the most recently used."""
        if (slot := self._slot_of.get(key)) is not None:
            self.acquire(slot)
            if slot in self._provisional:
                self._provisional.remove(slot)
                self._hold_in_store(slot)
            self.release(slot)

    def forget(self, key: bytes) -> None:
        """Frees the slot with this key, if it is provisional and nobody holds it."""
        slot = self._slot_of.get(key)
        if slot in self._provisional and slot not in self._ref_counts:
            self.evict(slot)

    def load(self, key: bytes) -> bool:
        """Brings a stored slot into the prefix cache, and says whether it could."""
        if self._store is None or not self._store.has(self.kind, key):
            return False
        slot = self.allocate()
        if loaded := self._store.load(self.kind, key, slot):
            self.publish(key, slot)
            self.keep(key)
        self.release(slot)
        return loaded

    def evict(self, slot: int) -> None:
        self._uncache(slot)
        self._unpublish(slot)
        self._free.append(slot)

    def discard_free(self) -> None:
        """Gives the memory of one free slot back."""
        self._discarded.append(self._free.pop())
        self._budget.resident -= self.slot_bytes
        self._budget.discard(self.kind, self._discarded[-1])

    def _uncache(self, slot: int) -> None:
        del self._budget.cached[self, slot]
        self.num_cached -= 1

    def _unpublish(self, slot: int) -> None:
        del self._slot_of[self._key_of.pop(slot)]
        self._provisional.discard(slot)

    def _hold_in_store(self, slot: int) -> None:
        if self._store is not None and slot not in self._provisional:
            self._store.hold(self.kind, self._key_of[slot], slot)

    def _release_in_store(self, slot: int) -> None:
        if self._store is not None and slot not in self._provisional:
            self._store.release(self.kind, self._key_of[slot])
