"""The scheduler's one view of all the kinds of cache that a model has. Sizes here are in bytes."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping

from octavo.model.plan.batch import PAGE_SIZE, Capacity
from octavo.model.plan.caches import CacheKind
from octavo.server.scheduling.caches.kind import KindManager
from octavo.server.scheduling.caches.paged import FullManager, WindowManager
from octavo.server.scheduling.caches.pool import MemoryBudget, SlotPool, SlotStore
from octavo.server.scheduling.caches.recurrent import RecurrentManager
from octavo.server.scheduling.sequence import Sequence

_PAGES_BETWEEN_SNAPSHOTS = 4096 // PAGE_SIZE  # in a long prompt, whose middle may be edited later


class CacheManager:
    """Lends the slots of every kind to sequences, and finds the longest prefix that all can resume from.

    Full pages can resume anywhere. A window or a state can resume only where its slots were kept, and to
    keep them everywhere would cost far more than the full pages do. So each sequence has *resume points*,
    the boundaries at which a later prompt is likely to part from it.
    """

    def __init__(
        self,
        capacity: Capacity,
        slot_bytes: Mapping[CacheKind, int],
        prefix_cache: bool = True,
        store: SlotStore | None = None,
        discard: Callable[[CacheKind, int], None] = lambda kind, slot: None,
    ) -> None:
        """`slot_bytes` has the model's kinds. `discard` gives a slot's memory back, for another kind."""
        self.budget = MemoryBudget(capacity.cache_bytes or capacity.pages * slot_bytes["full"], discard)
        self.pools = {kind: SlotPool(kind, size, self.budget, store) for kind, size in slot_bytes.items()}
        self.prefix_cache = prefix_cache
        self._store = store
        self._full = FullManager(self.pools["full"], prefix_cache)
        self._partial: list[KindManager] = []  # the kinds that resume only at resume points
        if "window" in self.pools:
            self._partial.append(WindowManager(self.pools["window"], prefix_cache, capacity))
        self.has_states = "recurrent" in self.pools
        if self.has_states:
            self._partial.append(RecurrentManager(self.pools["recurrent"], prefix_cache))
        self._kinds = [self._full, *self._partial]
        self._loads: dict[Sequence, list[tuple[SlotPool, bytes]]] = {}  # from the store, the next one last

    def spare(self, running: Iterable[Sequence]) -> int:
        """Counts the bytes that are left once these have room for all their tokens. It may be negative."""
        missing = (kind.missing(each) * kind.pool.slot_bytes for each in running for kind in self._kinds)
        return self.budget.available - sum(max(0, size) for size in missing)  # drafts may hold more

    def cost(self, sequence: Sequence, *, look_up: bool = True) -> int:
        """Counts the spare bytes that a waiting sequence takes. With no look-up, it shares nothing."""
        boundary = self._longest_hit(sequence) if look_up else 0
        costs = ((kind.cost(sequence, boundary, kind.pool.held), kind) for kind in self._kinds)
        return sum(slots * kind.pool.slot_bytes for slots, kind in costs)

    def would_fit(self, sequence: Sequence, beside: list[Sequence]) -> bool:
        """Says whether a waiting sequence would fit if only these others held slots."""
        boundary = self._longest_hit(sequence)
        total = 0
        for kind in self._kinds:
            held = {slot for other in beside for slot in kind.held(other)}
            slots = len(held) + sum(map(kind.missing, beside)) + kind.cost(sequence, boundary, held)
            total += slots * kind.pool.slot_bytes
        return total <= self.budget.size

    def admit(self, sequence: Sequence) -> None:
        """Starts a sequence from the prefix cache, and plans what it loads and where it can be resumed."""
        self.take_cached_prefix(sequence)
        if self.prefix_cache and self._partial:
            self._choose_resume_points(sequence)
        self._plan_loads(sequence)

    def take_cached_prefix(self, sequence: Sequence) -> None:
        """Skips a sequence over as many pages as the prefix cache lets it."""
        if (boundary := self._longest_hit(sequence)) > sequence.boundary:
            for kind in self._kinds:
                kind.resume(sequence, boundary)
            sequence.num_computed = boundary * PAGE_SIZE

    def follow(self, sequence: Sequence, leader: Sequence) -> bool:
        """Says whether a sequence should wait for another, which is about to compute its next pages.

        If so, the leader will keep what the sequence needs to resume where the two part.
        """
        pages = range(leader.boundary, min(sequence.logits_start, leader.logits_start) // PAGE_SIZE)
        if not pages or leader.boundary < sequence.boundary:
            return False
        if sequence.page_hash(pages.start) != leader.page_hash(pages.start):
            return False
        shared = bisect_left(pages, True, key=lambda at: sequence.page_hash(at) != leader.page_hash(at))
        leader.resume_points.add(pages.start + shared)
        return True

    def is_loading(self, sequence: Sequence) -> bool:
        return sequence in self._loads

    def load_from_store(self) -> None:
        """Brings a step's share of what sequences wait for into the prefix cache."""
        allowance = self._store.bytes_per_step if self._store else 0
        while self._loads and allowance > 0:
            sequence = min(self._loads, key=lambda each: len(self._loads[each]))
            loads = self._loads[sequence]
            pool, key = loads.pop()
            if not loads or pool.slot_bytes > self.budget.available:
                del self._loads[sequence]
            if key not in pool and pool.slot_bytes <= self.budget.available:
                allowance -= pool.slot_bytes
                if not pool.load(key):
                    self._plan_loads(sequence)

    def extend(self, sequence: Sequence, end: int, spare: int) -> int:
        """Gives a running sequence room to compute up to a position. Returns what is left of `spare`."""
        for kind in self._kinds:
            spare -= kind.extend(sequence, end, spare // kind.pool.slot_bytes) * kind.pool.slot_bytes
        return spare

    def extend_for_draft(self, sequence: Sequence, position: int) -> None:
        for kind in self._kinds:
            kind.extend_for_draft(sequence, position)

    def draft_cost(self, position: int) -> int:
        return sum(kind.draft_cost(position) * kind.pool.slot_bytes for kind in self._kinds)

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Records that this many more tokens are computed, and publishes what they completed."""
        if self.has_states or sequence.num_computed % PAGE_SIZE + tokens >= PAGE_SIZE:
            for kind in self._kinds:
                kind.advance(sequence, sequence.num_computed + tokens)
        sequence.num_computed += tokens

    def trim(self, sequence: Sequence) -> None:
        """Takes back the room of the drafts that were rejected."""
        for kind in self._kinds:
            kind.trim(sequence)

    def release(self, sequence: Sequence) -> None:
        """Takes back all that a sequence holds. It can be resumed where it stopped, while that is cached."""
        self._loads.pop(sequence, None)
        for kind in self._partial:
            kind.release(sequence)
        if self.prefix_cache and self._partial:
            # A resume point is evicted after the pages that follow it, and before those that lead to it.
            passed = {each for each in sequence.resume_points if each < sequence.boundary}
            for boundary in [sequence.boundary, *sorted(passed, reverse=True)]:
                self._full.cut(sequence, boundary)
                for kind in self._partial:
                    for number in reversed(kind.needs(boundary)):
                        kind.pool.keep(sequence.page_hash(number))
        self._full.release(sequence)
        sequence.num_computed = 0

    def _choose_resume_points(self, sequence: Sequence) -> None:
        last = (sequence.prompt_length - 1) // PAGE_SIZE  # where the other choices of its request start
        ahead = [
            last,
            last - 1,  # a template often rewrites the last turn, from the start of its generation prompt
            self._known_pages(sequence, stored=True),  # a prefix that two prompts share may have a third
            sequence.likely_prefix // PAGE_SIZE,
        ]
        if sequence.spans:  # where another question about the same images starts
            ahead.append(sequence.spans[-1].stop // PAGE_SIZE)
        if self.has_states:
            ahead += range(0, last, _PAGES_BETWEEN_SNAPSHOTS)
        sequence.resume_points |= {each for each in ahead if each > sequence.boundary} | {sequence.boundary}

    def _plan_loads(self, sequence: Sequence) -> None:
        self._loads.pop(sequence, None)
        if self._store and (boundary := self._longest_hit(sequence, stored=True)) > sequence.boundary:
            wanted = [
                (kind.pool, sequence.page_hash(at)) for kind in self._kinds for at in kind.needs(boundary)
            ]
            if loads := [(pool, key) for pool, key in reversed(wanted) if key not in pool]:
                self._loads[sequence] = loads

    def _known_pages(self, sequence: Sequence, *, stored: bool) -> int:
        """Finds the boundary up to which the full pages of a sequence are cached.

        It stops short of any position whose logits are wanted, so the last token is always computed.
        """
        boundary = sequence.boundary
        limit = sequence.logits_start // PAGE_SIZE if self.prefix_cache else 0
        while boundary < limit and _has(self._full.pool, sequence.page_hash(boundary), stored):
            boundary += 1
        return boundary

    def _longest_hit(self, sequence: Sequence, *, stored: bool = False) -> int:
        """Finds the latest boundary at which every kind can resume the sequence, or else its own."""
        for boundary in range(self._known_pages(sequence, stored=stored), sequence.boundary, -1):
            wanted = ((kind.pool, at) for kind in self._partial for at in reversed(kind.needs(boundary)))
            if all(_has(pool, sequence.page_hash(at), stored) for pool, at in wanted):
                return boundary
        return sequence.boundary


def _has(pool: SlotPool, key: bytes, stored: bool) -> bool:
    return key in pool or (stored and pool.is_stored(key))
