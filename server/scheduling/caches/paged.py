"""The managers of the two kinds of cache that lie in pages: full and window."""

from abc import abstractmethod
from collections.abc import Container

from octavo.model.plan.batch import PAGE_SIZE, RELEASED, Capacity, first_window_page, pages_for
from octavo.server.scheduling.caches.kind import KindManager
from octavo.server.scheduling.caches.pool import SlotPool
from octavo.server.scheduling.sequence import Sequence


class PagedManager(KindManager):
    """Keeps a page table for each sequence. A page is published only when it is full and computed."""

    @abstractmethod
    def table(self, sequence: Sequence) -> list[int]: ...

    @abstractmethod
    def most_pages(self, sequence: Sequence, boundary: int) -> int:
        """Counts the pages that a sequence holds at most, from a boundary to the end of its tokens."""

    def held(self, sequence: Sequence) -> list[int]:
        return self.table(sequence)[self.needs(sequence.boundary).start :]

    def missing(self, sequence: Sequence) -> int:
        num_held = len(self.table(sequence)) - self.needs(sequence.boundary).start
        return self.most_pages(sequence, sequence.boundary) - num_held

    def cost(self, sequence: Sequence, boundary: int, held: Container[int]) -> int:
        shared = sum(self.pool[sequence.page_hash(number)] in held for number in self.needs(boundary))
        return self.most_pages(sequence, boundary) - shared

    def draft_cost(self, position: int) -> int:
        return 0 if position % PAGE_SIZE else 1

    def extend(self, sequence: Sequence, end: int, spare: int) -> int:
        table = self.table(sequence)
        while len(table) < pages_for(end):
            table.append(self.pool.allocate())
        return 0

    def advance(self, sequence: Sequence, end: int) -> None:
        """Publishes the pages that are now full. A sequence gives up its copy of one that was published."""
        if not self.prefix_cache:
            return
        table = self.table(sequence)
        for number in range(sequence.boundary, end // PAGE_SIZE):
            own = table[number]
            table[number] = self.pool.acquire(self.pool.publish(sequence.page_hash(number), own))
            self.pool.release(own)

    def trim(self, sequence: Sequence) -> None:
        self.cut(sequence, pages_for(sequence.num_computed))

    def release(self, sequence: Sequence) -> None:
        self.cut(sequence, self.needs(sequence.boundary).start)
        self.table(sequence).clear()

    def cut(self, sequence: Sequence, pages: int) -> None:
        """Releases the end of a page table, from the tail.

        So a prefix is evicted from its end, and what is left of it can still be found.
        """
        table = self.table(sequence)
        while len(table) > pages:
            self.pool.release(table.pop())

    def take_published(self, sequence: Sequence, numbers: range) -> list[int]:
        return [self.pool.acquire(self.pool[sequence.page_hash(number)]) for number in numbers]


class FullManager(PagedManager):
    """A sequence holds a page for every position, and any published page can be resumed from."""

    def table(self, sequence: Sequence) -> list[int]:
        return sequence.pages

    def needs(self, boundary: int) -> range:
        return range(boundary)

    def most_pages(self, sequence: Sequence, boundary: int) -> int:
        return pages_for(len(sequence.tokens))

    def missing(self, sequence: Sequence) -> int:
        return pages_for(len(sequence.tokens)) - len(sequence.pages)

    def resume(self, sequence: Sequence, boundary: int) -> None:
        self.cut(sequence, sequence.boundary)
        sequence.pages += self.take_published(sequence, range(sequence.boundary, boundary))

    def advance(self, sequence: Sequence, end: int) -> None:
        super().advance(sequence, end)
        if self.prefix_cache:
            for number in range(sequence.boundary, end // PAGE_SIZE):
                self.pool.keep(sequence.page_hash(number))


class WindowManager(PagedManager):
    """A sequence holds the pages that the window reaches from its last boundary, and those after it."""

    def __init__(self, pool: SlotPool, prefix_cache: bool, capacity: Capacity) -> None:
        super().__init__(pool, prefix_cache)
        assert capacity.window is not None
        self._window = capacity.window
        self._most_pages = capacity.most_window_pages

    def table(self, sequence: Sequence) -> list[int]:
        return sequence.window_pages

    def needs(self, boundary: int) -> range:
        return range(first_window_page(boundary * PAGE_SIZE, self._window), boundary)

    def most_pages(self, sequence: Sequence, boundary: int) -> int:
        return min(pages_for(len(sequence.tokens)) - self.needs(boundary).start, self._most_pages)

    def resume(self, sequence: Sequence, boundary: int) -> None:
        needs = self.needs(boundary)
        pages = self.take_published(sequence, needs)
        self.cut(sequence, sequence.boundary)
        self._leave(sequence, self.needs(sequence.boundary))
        sequence.window_pages = [RELEASED] * needs.start + pages

    def advance(self, sequence: Sequence, end: int) -> None:
        super().advance(sequence, end)
        self._leave(sequence, range(self.needs(sequence.boundary).start, self.needs(end // PAGE_SIZE).start))

    def _leave(self, sequence: Sequence, numbers: range) -> None:
        for number in numbers:
            self.pool.release(sequence.window_pages[number])
            sequence.window_pages[number] = RELEASED
            if self.prefix_cache:
                self.retire(sequence, number)
