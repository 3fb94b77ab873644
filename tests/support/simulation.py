"""The scheduler and its cache managers, with a stand-in for the model that checks what each slot holds."""

import pytest

from octavo.model.plan.batch import NO_STATE, PAGE_SIZE, Batch, Capacity
from octavo.server.scheduling.caches.manager import CacheManager
from octavo.server.scheduling.scheduler import Scheduler
from octavo.server.scheduling.sequence import Sequence


class Store:
    """Keeps what the simulation's slots hold, and fails a share of its loads."""

    def __init__(self, rng, failures=0.2):
        self.memory = {}
        self.held = set()
        self.bytes_per_step = rng.choice([1, 9])
        self._rng = rng
        self._failures = failures
        self._kept = {}

    def has(self, kind, key):
        return (kind, key) in self._kept

    def load(self, kind, key, slot):
        if self._rng.random() < self._failures:
            del self._kept[kind, key]
            return False
        self.memory[kind, slot] = dict(self._kept[kind, key])
        return True

    def hold(self, kind, key, slot):
        assert (kind, key) not in self.held
        self.held.add((kind, key))
        self._kept[kind, key] = dict(self.memory[kind, slot])

    def release(self, kind, key):
        self.held.remove((kind, key))


class Simulation:
    """A full page takes one byte. `pages` is the budget, and a `window` or `state_bytes` adds that kind."""

    def __init__(self, prefix_cache=True, store=None, *, pages=64, window_bytes=2, state_bytes=0, **limits):
        self.whole_spans = limits.pop("whole_spans", False)
        usual = {"tokens": 512, "outputs": 16, "sequences": 8, "context": 512}
        sizes = {"full": 1, "window": window_bytes if limits.get("window") else 0, "recurrent": state_bytes}
        self.slot_bytes = {kind: size for kind, size in sizes.items() if size}
        self.capacity = Capacity(**usual | limits, pages=0).with_budget(pages, self.slot_bytes)
        self.memory = {}  # (kind, slot) -> {row: what was written there}
        self.caches = CacheManager(self.capacity, self.slot_bytes, prefix_cache, store, self._discard)
        self.scheduler = Scheduler(self.capacity, self.caches, whole_spans=self.whole_spans)
        self.lengths = {}
        self.salts = {}
        self.images = {}  # for a sequence that has any, the digest of the one at each position
        self.next_output = {}
        self.num_computed = 0
        if store is not None:
            store.memory = self.memory

    @property
    def resident_bytes(self):
        return sum(self.slot_bytes[kind] for kind, _ in self.memory)

    def add(self, prompt, new_tokens=1, salt="", **options):
        sequence = Sequence(prompt, salt=salt, **options)
        self.lengths[sequence] = len(prompt) + new_tokens
        self.salts[sequence] = salt
        self.next_output[sequence] = sequence.logits_start
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.lengths[sequence]

    def run(self, prompt, new_tokens=1):
        sequence = self.add(prompt, new_tokens)
        self.finish()
        return sequence

    def step(self, seconds=0.001):
        if not (step := self.scheduler.schedule()):
            return {}
        self._forward(step)
        for sequence, chunk, drafts in step:
            self.num_computed += len(chunk.tokens)
            end = chunk.start + len(chunk.tokens)
            if chunk.outputs:  # each wanted row comes once, in order
                assert end - chunk.outputs == self.next_output[sequence]
                self.next_output[sequence] = end - drafts
        self.scheduler.complete(step, seconds)
        for sequence, _, drafts in step:
            if sequence.num_uncomputed == 0:
                self._emit(sequence, drafts)
        held = {slot for sequence in self.scheduler.running for slot in _slots(sequence)}
        assert self.caches.budget.held == sum(self.slot_bytes[kind] for kind, _ in held)
        assert self.resident_bytes <= self.caches.budget.size
        return {sequence: len(chunk.tokens) for sequence, chunk, _ in step}

    def finish(self):
        for _ in range(20_000):
            if not self.lengths:
                return
            self.step()
        pytest.fail("a sequence never ended")

    def guess(self, position):
        return []

    def _forward(self, step):
        """Writes a digest of the salt and the tokens so far, wherever a model writes a key or a state."""
        batch = Batch.build([work.chunk for work in step], 100, self.capacity)
        used = []
        for number, (sequence, chunk, _) in enumerate(step):
            digests = [hash(self.salts[sequence])]
            images = self.images.get(sequence, {})
            for position, token in enumerate((*sequence.tokens[: chunk.start], *chunk.tokens)):
                digests.append(hash((digests[-1], token, images.get(position))))
            read, written = set(), set()
            for kind in self.slot_bytes.keys() - {"recurrent"}:
                table = batch.pages[batch.table_starts(kind)[batch.spans[number].start] :].tolist()
                first = max(0, chunk.start + 1 - self.capacity.window) if kind == "window" else 0
                for position in range(first, len(digests) - 1):
                    slot = kind, table[position // PAGE_SIZE]
                    if position >= chunk.start:
                        written.add(slot)
                        self.memory.setdefault(slot, {})[position % PAGE_SIZE] = digests[position + 1]
                    read.add(slot)
                    assert self.memory[slot][position % PAGE_SIZE] == digests[position + 1]
            if "recurrent" in self.slot_bytes:
                for row, count, source, target in batch.runs[slice(*batch.first_runs[number : number + 2])]:
                    position = batch.positions[row]
                    state = digests[0] if source == NO_STATE else self.memory["recurrent", source][0]
                    assert state == digests[position]
                    self.memory["recurrent", target] = {0: digests[position + count]}
                    read |= {("recurrent", source), ("recurrent", target)}
                    written.add(("recurrent", target))
            used.append((read, written))
        for _, written in used:  # chunks run side by side
            assert not any(written & read for read, theirs in used if theirs is not written)

    def _discard(self, kind, slot):
        self.memory.pop((kind, slot), None)

    def _emit(self, sequence, drafts):
        for draft in [*sequence.drafts[:drafts], None]:
            sequence.tokens.append(len(sequence.tokens) % 3)
            if sequence.tokens[-1] != draft or len(sequence.tokens) == self.lengths[sequence]:
                break
        if drafts:
            self.scheduler.accept_drafts(sequence)
            self.next_output[sequence] = len(sequence.tokens) - 1
        sequence.drafts = self.guess(len(sequence.tokens))
        if len(sequence.tokens) == self.lengths[sequence]:
            self.remove(sequence)


def _slots(sequence):
    tables = {"full": sequence.pages, "window": sequence.window_pages, "recurrent": [sequence.state]}
    return [(kind, slot) for kind, slots in tables.items() for slot in slots if slot >= 0]
