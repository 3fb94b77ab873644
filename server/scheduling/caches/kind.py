"""The interface behind which each kind of cache has its manager."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable

from octavo.server.scheduling.caches.pool import SlotPool
from octavo.server.scheduling.sequence import Sequence


class KindManager(ABC):
    """Lends one kind's slots to sequences, and publishes those that others could resume from.

    A sequence resumes only at a *boundary*, which is a count of whole pages. A slot of any kind is published
    under the hash of the page that it ends with. Sizes here are counts of slots.
    """

    def __init__(self, pool: SlotPool, prefix_cache: bool) -> None:
        self.pool = pool
        self.prefix_cache = prefix_cache

    @abstractmethod
    def needs(self, boundary: int) -> range:
        """Lists the pages under whose hashes lie the slots that resume at a boundary."""

    @abstractmethod
    def held(self, sequence: Sequence) -> Iterable[int]:
        """Lists the slots that a sequence holds between steps."""

    @abstractmethod
    def missing(self, sequence: Sequence) -> int:
        """Counts the further slots that a sequence must be able to get, to compute all its tokens."""

    @abstractmethod
    def cost(self, sequence: Sequence, boundary: int, held: Container[int]) -> int:
        """Counts the slots beyond those `held` that a waiting sequence takes, if it resumes at a boundary."""

    @abstractmethod
    def draft_cost(self, position: int) -> int:
        """Counts the slots that a draft token at this position adds."""

    @abstractmethod
    def resume(self, sequence: Sequence, boundary: int) -> None:
        """Gives a sequence the published slots of a later boundary, before its count moves there."""

    @abstractmethod
    def extend(self, sequence: Sequence, end: int, spare: int) -> int:
        """Gives a sequence room to compute up to a position.

        It may use `spare` slots for the prefix cache's sake, and returns how many it did.
        """

    def extend_for_draft(self, sequence: Sequence, position: int) -> None:
        """Adds room for a draft token at the next position, which `trim` can take back."""
        self.extend(sequence, position + 1, 0)

    @abstractmethod
    def advance(self, sequence: Sequence, end: int) -> None:
        """Publishes what a sequence has computed up to a position, before its count moves there."""

    @abstractmethod
    def trim(self, sequence: Sequence) -> None:
        """Takes back the room that a sequence has beyond its computed tokens."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Takes back all that a sequence holds."""

    def retire(self, sequence: Sequence, number: int) -> None:
        """Keeps a slot that the sequence has left behind if a resume point needs it, and else frees it."""
        if any(number in self.needs(boundary) for boundary in sequence.resume_points):
            self.pool.keep(sequence.page_hash(number))
        else:
            self.pool.forget(sequence.page_hash(number))
