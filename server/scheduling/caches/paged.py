"""The manager of the paged KV cache and of its prefix cache. A page is what vLLM calls a block.

It knows which sequences hold which pages, and evicts the least recently used of those that nobody holds.
"""

from collections import OrderedDict
from itertools import takewhile
from typing import NamedTuple, Protocol

from octavo.model.plan.batch import PAGE_SIZE, pages_for
from octavo.server.scheduling.sequence import Sequence


class PageStore(Protocol):
    """Keeps published pages beyond the pool, under their hashes."""

    loads_per_step: int  # as many as do not hold up other sequences for long

    def __contains__(self, key: bytes) -> bool: ...

    def load(self, key: bytes, page: int) -> bool:
        """Fills the page. If it cannot, the store no longer contains the key."""

    def hold(self, key: bytes, page: int) -> None:
        """Says that the page has these contents and is in use, so that it is saved and not evicted."""

    def release(self, key: bytes) -> None:
        """Says that no sequence holds the page any more."""


class Snapshot(NamedTuple):
    """The state of the pool at one moment.

    Pages from `touched` on are free. One below it that is neither held nor free is cached.
    """

    touched: int
    holders: dict[int, int]
    blank: list[int]


class KVCacheManager:
    """Lends pages to sequences. A page is held (by one or more), cached (published, held by none) or free.

    A page is published in the prefix cache only when it is full and computed, so nobody writes to a page that
    others can see.
    """

    def __init__(self, size: int, prefix_cache: bool = True, store: PageStore | None = None) -> None:
        self.size = size
        self._prefix_cache = prefix_cache
        self._store = store
        self._ref_counts: dict[int, int] = {}  # page -> how many sequences hold it
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self._untouched = 0  # pages from here on are free too, and have cost no memory yet
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._ref_counts)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def snapshot(self) -> Snapshot:
        """Copies the state, from any thread. A page that changes hands meanwhile may be taken for cached.

        Each copy is atomic. `_untouched` only grows and is read last, so it covers every page in them.
        """
        holders = self._ref_counts.copy()
        blank = self._free.copy()
        return Snapshot(self._untouched, holders, blank)

    def cost(self, sequence: Sequence) -> int:
        """Counts the available pages that the sequence takes to compute all its tokens."""
        return sequence.missing_pages - sum(
            page in self._ref_counts for page in self._find_cached_prefix(sequence)
        )

    def would_fit(self, sequence: Sequence, beside: list[Sequence]) -> bool:
        """Says whether the sequence could compute all its tokens if only these others held pages."""
        shared = self._find_cached_prefix(sequence)
        held = set(shared).union(*(other.pages for other in beside))
        missing = sum(each.missing_pages for each in (sequence, *beside)) - len(shared)
        return len(held) + missing <= self.size

    def next_page_hash(self, sequence: Sequence) -> bytes | None:
        """Returns the hash of the page that the sequence computes next, if it could be shared."""
        number = sequence.num_computed // PAGE_SIZE
        shareable = self._prefix_cache and number < sequence.logits_start // PAGE_SIZE
        return sequence.page_hash(number) if shareable else None

    def take_cached_prefix(self, sequence: Sequence) -> None:
        """Skips the sequence over the pages that it finds in the prefix cache."""
        for page in self._find_cached_prefix(sequence):
            if self._store is not None and page in self._cached:
                self._store.hold(self._hash_of[page], page)
            self._cached.pop(page, None)
            self._add_reference(sequence, page)
            sequence.num_computed += PAGE_SIZE

    def load_from_store(self, sequences: list[Sequence]) -> set[Sequence]:
        """Skips running sequences over the pages that the store has. Returns those with more to load."""
        if self._store is None:
            return set()
        loads = self._store.loads_per_step
        unfinished = set()
        for sequence in sequences:
            while sequence.num_uncomputed > 1 and sequence.num_computed == len(sequence.pages) * PAGE_SIZE:
                self.take_cached_prefix(sequence)
                if (key := self.next_page_hash(sequence)) is None or key not in self._store:
                    break
                if (loads := loads - 1) < 0:
                    unfinished.add(sequence)
                    break
                self.extend(sequence, PAGE_SIZE)
                if self._store.load(key, sequence.pages[-1]):
                    self.advance(sequence, PAGE_SIZE)
                else:
                    self.trim(sequence, sequence.num_computed)
        return unfinished

    def extend(self, sequence: Sequence, tokens: int) -> None:
        """Gives the sequence room for this many more tokens. The caller has made sure that there is some."""
        while len(sequence.pages) < pages_for(sequence.num_computed + tokens):
            self._add_reference(sequence, self._allocate())

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Records that this many more tokens are computed, and publishes the pages that they filled."""
        filled = range(sequence.num_computed // PAGE_SIZE, (sequence.num_computed + tokens) // PAGE_SIZE)
        sequence.num_computed += tokens
        if not self._prefix_cache:
            return
        for number in filled:
            key = sequence.page_hash(number)
            page = sequence.pages[number]
            if key not in self._page_of:
                self._page_of[key] = page
                self._hash_of[page] = key
                if self._store is not None:
                    self._store.hold(key, page)

    def release(self, sequence: Sequence) -> None:
        self.trim(sequence, 0)
        sequence.num_computed = 0

    def trim(self, sequence: Sequence, tokens: int) -> None:
        """Leaves the sequence only the pages that this many tokens need."""
        # From the tail, so that a prefix is evicted from its end and what is left of it can still be found.
        while len(sequence.pages) > pages_for(tokens):
            page = sequence.pages.pop()
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0:
                del self._ref_counts[page]
                if page in self._hash_of:
                    self._cached[page] = None
                    if self._store is not None:
                        self._store.release(self._hash_of[page])
                else:
                    self._free.append(page)

    def _find_cached_prefix(self, sequence: Sequence) -> list[int]:
        """Lists the published pages that continue the sequence.

        It stops short of any position whose logits are wanted, so the last token is always computed.
        """
        if not self._prefix_cache or sequence.num_computed != len(sequence.pages) * PAGE_SIZE:
            return []
        hashes = map(sequence.page_hash, range(len(sequence.pages), sequence.logits_start // PAGE_SIZE))
        return [self._page_of[key] for key in takewhile(self._page_of.__contains__, hashes)]

    def _add_reference(self, sequence: Sequence, page: int) -> None:
        self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
        sequence.pages.append(page)

    def _allocate(self) -> int:
        """Takes a free page, or else evicts the least recently used cached one."""
        if self._free:
            return self._free.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return self._untouched - 1
        page, _ = self._cached.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page
