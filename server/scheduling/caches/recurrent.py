"""The manager of recurrent states.

A state cannot be cut back, so a prefix can be resumed only where a snapshot of its state was kept. A chunk
reads one slot and writes others, so a snapshot is just a slot that is published and not written again.
"""

from collections.abc import Container

from octavo.model.plan.batch import NO_STATE, PAGE_SIZE
from octavo.server.scheduling.caches.kind import KindManager
from octavo.server.scheduling.sequence import Sequence


class RecurrentManager(KindManager):
    """A sequence holds one state, and while a step runs, the slots that its chunk writes.

    Its latest boundary always has a snapshot too, since the reply may end or be paused at any token. That
    one is freed at the next boundary. Snapshots take only spare slots, so they never hold up a sequence.
    """

    def needs(self, boundary: int) -> range:
        return range(max(0, boundary - 1), boundary)

    def held(self, sequence: Sequence) -> list[int]:
        return [] if sequence.state == NO_STATE else [sequence.state]

    def missing(self, sequence: Sequence) -> int:
        return 1 if sequence.state == NO_STATE or self.pool.is_shared(sequence.state) else 0

    def cost(self, sequence: Sequence, boundary: int, held: Container[int]) -> int:
        # Once it shares a snapshot, the other holder cannot write to it either.
        return 2 if boundary and self.pool[sequence.page_hash(boundary - 1)] in held else 1

    def draft_cost(self, position: int) -> int:
        return 1  # any draft may be the last that is accepted

    def resume(self, sequence: Sequence, boundary: int) -> None:
        self._set_state(sequence, self.pool.acquire(self.pool[sequence.page_hash(boundary - 1)]))
        self._set_snapshot(sequence, boundary)

    def extend(self, sequence: Sequence, end: int, spare: int) -> int:
        used = 0
        if self.missing(sequence):
            target = self.pool.allocate()
        elif spare and self.pool.is_published(sequence.state):
            target = self.pool.allocate()
            used += 1
        else:
            if self.pool.is_published(sequence.state):
                self.pool.withdraw(sequence.state)
            target = self.pool.acquire(sequence.state)
        boundaries = self._snapshots_before(sequence, end)[: spare - used]
        sequence.saves = [(boundary * PAGE_SIZE, self.pool.allocate()) for boundary in reversed(boundaries)]
        sequence.saves.append((end, target))
        return used + len(boundaries)

    def extend_for_draft(self, sequence: Sequence, position: int) -> None:
        sequence.saves.append((position + 1, self.pool.allocate()))

    def advance(self, sequence: Sequence, end: int) -> None:
        while sequence.saves and sequence.saves[0][0] <= end:
            position, slot = sequence.saves.pop(0)
            self._set_state(sequence, slot)
            if self.prefix_cache and position % PAGE_SIZE == 0:
                self.pool.publish(sequence.page_hash(position // PAGE_SIZE - 1), slot)
                self._set_snapshot(sequence, position // PAGE_SIZE)

    def trim(self, sequence: Sequence) -> None:
        while sequence.saves:
            self.pool.release(sequence.saves.pop()[1])

    def release(self, sequence: Sequence) -> None:
        self.trim(sequence)
        self._set_state(sequence, NO_STATE)
        sequence.snapshot = 0

    def _snapshots_before(self, sequence: Sequence, end: int) -> list[int]:
        """Lists the boundaries inside a chunk whose states are worth saving, the latest first."""
        if not self.prefix_cache:
            return []
        inside = range(sequence.boundary + 1, (end - 1) // PAGE_SIZE + 1)
        latest = end // PAGE_SIZE
        return [each for each in reversed(inside) if each == latest or each in sequence.resume_points]

    def _set_state(self, sequence: Sequence, slot: int) -> None:
        if sequence.state != NO_STATE:
            self.pool.release(sequence.state)
        sequence.state = slot

    def _set_snapshot(self, sequence: Sequence, boundary: int) -> None:
        if sequence.snapshot:
            self.retire(sequence, sequence.snapshot - 1)
        sequence.snapshot = boundary
