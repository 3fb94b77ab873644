"""Continuous batching: each step closes the gaps of the running sequences, decodes first."""

import math
from collections import Counter, OrderedDict
from typing import NamedTuple

from octavo.model.batch import PAGE_SIZE, Capacity, Chunk
from octavo.server.scheduling.budget import Budget
from octavo.server.scheduling.pages import PageManager, PageStore
from octavo.server.scheduling.sequence import Sequence

# A step of this many rows is bound by arithmetic and not by reading the weights, so drafts gain nothing.
_MOST_ROWS_WITH_DRAFTS, _MOST_DRAFTING = 8, 2


class Work(NamedTuple):
    sequence: Sequence
    chunk: Chunk
    drafts: int = 0  # how many of the chunk's last tokens are guesses


class Scheduler:
    """Call `schedule`, run the chunks, call `complete`. Then, where a sequence has no gap, append or remove.

    A chunk with drafts may yield several tokens. Append them all, and then call `settle`.

    The sequence that has run longest is never preempted and gains in every step, and one sequence always fits
    the pool. So every sequence ends.
    """

    def __init__(
        self,
        capacity: Capacity,
        prefix_cache: bool = True,
        *,
        whole: bool = False,
        doubling_depth: float = math.inf,
        store: PageStore | None = None,
    ) -> None:
        """`whole` is for an encoder: each sequence runs in one step, and shares no page."""
        assert not whole or min(capacity.tokens, capacity.outputs) >= capacity.context
        assert min(capacity.tokens, capacity.outputs) >= capacity.sequences
        self._capacity, self._budget = capacity, Budget(doubling_depth)
        self._whole, self.pages = whole, PageManager(capacity.pages, prefix_cache and not whole, store)
        self.running: list[Sequence] = []  # in order of admission
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # the preempted, then in order of arrival
        self._owed = 0  # pages that the running sequences need and do not hold yet
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0  # since the start

    def add(self, sequence: Sequence) -> None:
        assert 0 < len(sequence.tokens) <= self._capacity.context
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self.pages.release(sequence)

    def schedule(self) -> list[Work]:
        """The step is empty only while every sequence is loading stored pages."""
        self._preempt_and_admit()
        shares = self._whole_shares() if self._whole else self._shares()
        step, spare_outputs = [], self._capacity.outputs - len(shares)  # one row is set aside for each
        for sequence, share in shares.items():
            start = sequence.computed
            end = min(start + share, sequence.wanted_from + 1 + spare_outputs)
            outputs = max(0, end - sequence.wanted_from)
            spare_outputs -= max(0, outputs - 1)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = start
                self.prompt_tokens += len(sequence.tokens)
                self.cached_tokens += start
            self.pages.extend(sequence, end - start)
            chunk = Chunk(sequence.tokens[start:end], start, sequence.pages, outputs, sequence.second_text)
            step.append(Work(sequence, chunk))
        return self._with_drafts(step, spare_outputs) if len(step) <= _MOST_DRAFTING else step

    def complete(self, step: list[Work], seconds: float) -> None:
        for sequence, chunk, drafts in step:
            self.pages.advance(sequence, len(chunk.tokens) - drafts)
            sequence.wanted_from += chunk.outputs - drafts
        self._budget.record([work.chunk for work in step], seconds)

    def settle(self, sequence: Sequence) -> None:
        """All but the last of the new tokens were drafted rightly, so their keys and values are in place."""
        self.pages.advance(sequence, sequence.gap - 1)
        sequence.wanted_from = sequence.computed
        self.pages.trim(sequence, sequence.computed)

    def _with_drafts(self, step: list[Work], spare_outputs: int) -> list[Work]:
        """Drafts get what is left over. No page that a sequence is owed goes to a guess."""
        if any(work.sequence.gap > 1 for work in step):
            return step
        spare = min(min(_MOST_ROWS_WITH_DRAFTS, self._capacity.tokens) - len(step), spare_outputs)
        spare_pages = self.pages.available - sum(sequence.missing_pages for sequence in self.running)
        for number, (sequence, chunk, _) in enumerate(step):
            room = min((len(sequence.pages) + spare_pages) * PAGE_SIZE, self._capacity.context)
            if drafts := sequence.drafts[: min(spare // len(step), room - len(sequence.tokens))]:
                self.pages.extend(sequence, 1 + len(drafts))
                spare_pages += sequence.missing_pages  # which is now zero or less
                longer = chunk._replace(tokens=[*chunk.tokens, *drafts], outputs=1 + len(drafts))
                step[number] = Work(sequence, longer, len(drafts))
        return step

    def _preempt_and_admit(self) -> None:
        """Leaves enough pages available for all the tokens that the running sequences have."""
        for sequence in self.running:
            if sequence.gap > 1:
                self.pages.adopt(sequence)
        self._owed = sum(sequence.missing_pages for sequence in self.running)
        while self._owed > self.pages.available:
            self._preempt(self._spare_sibling() or self.running[-1])

        # Each group gets one sequence, at the expense of others' siblings, before any gets a second.
        groups = {sequence.group for sequence in self.running}
        while first := next((sequence for sequence in self.waiting if sequence.group not in groups), None):
            while not self._fits(first):
                if (sibling := self._spare_sibling()) is None:
                    return
                self._preempt(sibling)
            self._admit(first)
            groups.add(first.group)
        while self.waiting and self._fits(oldest := next(iter(self.waiting))):
            self._admit(oldest)

    def _spare_sibling(self) -> Sequence | None:
        """The newest sequence of the largest group, unless it is the group's only one."""
        sizes = Counter(sequence.group for sequence in self.running)
        newest = max(reversed(self.running), key=lambda sequence: sizes[sequence.group], default=None)
        return newest if newest and sizes[newest.group] > 1 else None

    def _fits(self, sequence: Sequence) -> bool:
        has_slot = len(self.running) < self._capacity.sequences
        return has_slot and self._owed + self.pages.cost(sequence) <= self.pages.available

    def _admit(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self.running.append(sequence)
        self.pages.adopt(sequence)
        self._owed += sequence.missing_pages

    def _preempt(self, sequence: Sequence) -> None:
        self._owed -= sequence.missing_pages
        self.remove(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _shares(self) -> dict[Sequence, int]:
        ready = self._ready()
        shares = {sequence: 1 for sequence in ready if sequence.gap == 1}
        if prompts := [sequence for sequence in ready if sequence.gap > 1]:
            depth = max(sequence.computed for sequence in prompts)
            tokens = self._budget.prompt_tokens([sequence.computed for sequence in shares], depth)
            shares |= _share_out(prompts, min(tokens, self._capacity.tokens - len(shares)))
        return shares

    def _whole_shares(self) -> dict[Sequence, int]:
        """The oldest, and then the shortest of the rest while they fit."""
        shares, room = {}, min(self._capacity.tokens, self._capacity.outputs)
        for sequence in (*self.running[:1], *sorted(self.running[1:], key=lambda sequence: sequence.gap)):
            if (room := room - sequence.gap) >= 0:
                shares[sequence] = sequence.gap
        return shares

    def _ready(self) -> list[Sequence]:
        """Of the sequences that need the same page next, the oldest computes it and the rest wait."""
        ready, claimed, loading = [], set(), self.pages.restore(self.running)
        for sequence in self.running:
            awaited = self.pages.awaited_hash(sequence)
            if sequence not in loading and (awaited is None or awaited not in claimed):
                ready.append(sequence)
                claimed.add(awaited)
        return ready


def _share_out(prompts: list[Sequence], tokens: int) -> dict[Sequence, int]:
    """The oldest prompt is sure of half, so none starves. The rest goes to the shortest, so they pass it."""
    shares = {prompts[0]: min(prompts[0].gap, (tokens + 1) // 2)}
    tokens -= shares[prompts[0]]
    for sequence in sorted(prompts, key=lambda sequence: sequence.gap):
        if extra := min(tokens, sequence.gap - shares.get(sequence, 0)):
            shares[sequence] = shares.get(sequence, 0) + extra
            tokens -= extra
    return shares
