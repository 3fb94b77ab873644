"""The stored responses of /v1/responses: in memory, bounded in bytes and age, and apart for each API key.

A response holds only the items of its own turn, and points to the turn before it. So a chain takes memory in
proportion to its length. A turn stays, and is counted, for as long as any stored response leads to it, which
is why a chain outlives its first responses.
"""

import secrets
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from octavo.server.errors import RequestError

# Python's objects and table entries, beside the JSON that they hold.
_ITEM_OVERHEAD_BYTES = 700
_RESPONSE_OVERHEAD_BYTES = 700
_MOST_REMEMBERED_IDS = 20_000  # for each key, of the responses and items that are not there
_RUN_DIGITS = 8
_RANDOM_DIGITS = 32


class Absence(Enum):
    """Why an id finds nothing."""

    UNFINISHED = "is not stored, because its request is still running, failed or was dropped."
    NOT_ASKED = "was never stored, because its request had store: false."
    DISABLED = "was never stored, because the server runs with --response-store-bytes 0."
    TOO_LARGE = "was never stored, because its conversation does not fit in --response-store-bytes."
    EXPIRED = "has expired, as it is older than --response-store-seconds."
    EVICTED = "was evicted to keep the store within --response-store-bytes."
    DELETED = "was deleted."
    OTHER_RUN = "is from before the server's last restart, or from another replica. The store is in memory."
    UNKNOWN = "was not found. It was never stored under this API key, or has long been gone."


class StoredItem(NamedTuple):
    id: str
    json: bytes


class Turn:
    """The items that one response added to a conversation."""

    __slots__ = ("chain_bytes", "holders", "inputs", "outputs", "own_bytes", "previous")

    def __init__(self, previous: "Turn | None", inputs: list[StoredItem], outputs: list[StoredItem]) -> None:
        self.previous = previous
        self.inputs = inputs
        self.outputs = outputs
        sizes = (len(item.id) + len(item.json) + _ITEM_OVERHEAD_BYTES for item in (*inputs, *outputs))
        self.own_bytes: int = sum(sizes) + _RESPONSE_OVERHEAD_BYTES
        self.chain_bytes: int = self.own_bytes + (previous.chain_bytes if previous else 0)
        self.holders = 0  # its response while that is stored, and each counted turn that follows it

    def context(self) -> list[StoredItem]:
        """Lists the items that the model read: those of all earlier turns, and this one's inputs."""
        _, *earlier = self.chain()
        return [item for turn in reversed(earlier) for item in (*turn.inputs, *turn.outputs)] + self.inputs

    def chain(self) -> Iterator["Turn"]:
        """Yields this turn, and then the earlier ones from the latest."""
        turn: Turn | None = self
        while turn is not None:
            yield turn
            turn = turn.previous


class StoredResponse(NamedTuple):
    json: bytes
    turn: Turn
    expiry: float


@dataclass
class _Partition:
    """All that belongs to one API key."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)  # oldest first
    items: dict[str, dict[str, bytes]] = field(default_factory=dict)  # by their id, then their response's
    absences: OrderedDict[str, Absence] = field(default_factory=OrderedDict)
    num_bytes: int = 0

    def add(self, response_id: str, response: StoredResponse) -> None:
        self.responses[response_id] = response
        self.absences.pop(response_id, None)
        for item in (*response.turn.inputs, *response.turn.outputs):
            self.items.setdefault(item.id, {})[response_id] = item.json
        self.num_bytes += len(response.json)
        # The earlier turns may have been dropped while this one was generated, and then count again.
        for turn in response.turn.chain():
            turn.holders += 1
            if turn.holders > 1:
                break
            self.num_bytes += turn.own_bytes

    def remove(self, response_id: str, absence: Absence) -> None:
        response = self.responses.pop(response_id)
        for item_id in {item.id for item in (*response.turn.inputs, *response.turn.outputs)}:
            del self.items[item_id][response_id]
            if not self.items[item_id]:
                del self.items[item_id]
        self.note([response_id, *(item.id for item in response.turn.outputs)], absence)
        self.num_bytes -= len(response.json)
        for turn in response.turn.chain():
            turn.holders -= 1
            if turn.holders:
                break
            self.num_bytes -= turn.own_bytes

    def note(self, ids: Iterable[str], absence: Absence) -> None:
        for each in ids:
            self.absences[each] = absence
            self.absences.move_to_end(each)
        while len(self.absences) > _MOST_REMEMBERED_IDS:
            self.absences.popitem(last=False)


class ResponseStore:
    """Any thread may use it. `owner` stands for an API key, and there must be only a few."""

    def __init__(
        self, max_bytes: int, max_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._clock = clock
        self._partitions: dict[bytes, _Partition] = {}
        self._lock = threading.Lock()
        self._run = _with_checksum(secrets.token_hex(_RUN_DIGITS // 2))

    @property
    def is_enabled(self) -> bool:
        return self._max_bytes > 0

    @property
    def num_bytes(self) -> int:
        with self._lock:
            return self._total_bytes()

    def new_id(self, prefix: str) -> str:
        """Makes an id for a response or an item. It names this run of the server, so a later run knows it."""
        return f"{prefix}_{self._run}{secrets.token_hex(_RANDOM_DIGITS // 2)}"

    def save(self, owner: bytes, response_id: str, response: bytes, turn: Turn) -> bool:
        """Stores a response, and says whether it fitted.

        Room is made at the cost of the key that holds the most, so no key can push out one that holds less.
        """
        ids = [response_id, *(item.id for item in turn.outputs)]
        with self._lock:
            partition = self._partition(owner)
            size = turn.chain_bytes + len(response)
            if size <= self._max_bytes:
                partition.add(response_id, StoredResponse(response, turn, self._clock() + self._max_seconds))
            while self._total_bytes() > self._max_bytes:
                largest = max(self._partitions.values(), key=lambda each: each.num_bytes)
                largest.remove(next(iter(largest.responses)), Absence.EVICTED)
            if response_id not in partition.responses:
                partition.note(ids, Absence.TOO_LARGE)
            return response_id in partition.responses

    def note(self, owner: bytes, ids: Iterable[str], absence: Absence) -> None:
        """Remembers why these responses or items are not stored."""
        with self._lock:
            self._partition(owner).note(ids, absence)

    def response(self, owner: bytes, response_id: str, param: str | None = None) -> StoredResponse:
        """Returns a response, or raises a 404 that says why it is not there."""
        with self._lock:
            return self._response(self._partition(owner), response_id, param)

    def item(self, owner: bytes, item_id: str, param: str) -> StoredItem:
        """Returns an input or output item of a stored response, or raises a 404."""
        with self._lock:
            partition = self._partition(owner)
            if item_id not in partition.items:
                raise self._not_found(partition, "item", item_id, param, "item_not_found")
            return StoredItem(item_id, next(reversed(partition.items[item_id].values())))

    def delete(self, owner: bytes, response_id: str) -> None:
        with self._lock:
            partition = self._partition(owner)
            self._response(partition, response_id, None)
            partition.remove(response_id, Absence.DELETED)

    def drop_expired(self) -> None:
        """Frees what is too old. Looking up an id does not depend on it."""
        with self._lock:
            for partition in self._partitions.values():
                self._expire(partition)

    def _partition(self, owner: bytes) -> _Partition:
        if owner not in self._partitions:
            self._partitions[owner] = _Partition()
        self._expire(self._partitions[owner])
        return self._partitions[owner]

    def _expire(self, partition: _Partition) -> None:
        now = self._clock()
        while partition.responses:
            response_id, response = next(iter(partition.responses.items()))
            if response.expiry > now:
                return
            partition.remove(response_id, Absence.EXPIRED)

    def _total_bytes(self) -> int:
        return sum(partition.num_bytes for partition in self._partitions.values())

    def _response(self, partition: _Partition, response_id: str, param: str | None) -> StoredResponse:
        if response_id not in partition.responses:
            code = "previous_response_not_found" if param else "response_not_found"
            raise self._not_found(partition, "response", response_id, param, code)
        return partition.responses[response_id]

    def _not_found(
        self, partition: _Partition, noun: str, given: str, param: str | None, code: str
    ) -> RequestError:
        """Uses only this key's records and the id's form, so another key's id reads as a made-up one."""
        run = given.rpartition("_")[2][:-_RANDOM_DIGITS]
        is_from_other_run = run != self._run and run == _with_checksum(run[:_RUN_DIGITS])
        absence = partition.absences.get(given, Absence.OTHER_RUN if is_from_other_run else Absence.UNKNOWN)
        hint = "Send the whole history as input instead." if param else ""
        return RequestError(f"The {noun} {given!r:.100} {absence.value}", param, code, 404, hint=hint)


def _with_checksum(run: str) -> str:
    """Adds four digits, which tell an id that Octavo made from any other."""
    return f"{run}{zlib.crc32(run.encode()) & 0xFFFF:04x}"
