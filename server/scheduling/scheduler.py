"""Continuous batching with chunked prefill and preemption: decodes first, then prompt chunks."""

import math
from bisect import insort
from collections import Counter
from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from operator import attrgetter
from typing import NamedTuple

from octavo.model.plan.batch import PAGE_SIZE, Capacity, Chunk
from octavo.server.scheduling import fairness
from octavo.server.scheduling.budget import TokenBudget
from octavo.server.scheduling.caches.manager import CacheManager
from octavo.server.scheduling.sequence import Sequence

# A step of this many rows is bound by arithmetic and not by reading the weights, so drafts gain nothing.
MOST_ROWS_WITH_DRAFTS = 8
MOST_DRAFTING = 2  # sequences in a step
_MOST_LOOKUPS = 4  # of sequences that then do not fit, in one step. Each walks through the prefix cache.
_ARRIVAL = attrgetter("arrival")


class ScheduledChunk(NamedTuple):
    """The chunk of one sequence that a step computes."""

    sequence: Sequence
    chunk: Chunk
    drafts: int = 0  # how many of the chunk's last tokens are guesses


class Scheduler:
    """Decides which tokens of which sequences each step computes.

    Call `schedule`, run the chunks, and call `complete`. Then, where all of a sequence's tokens are computed,
    append the next one or remove the sequence. A chunk with draft tokens may yield several. Append them all,
    and then call `accept_drafts`. A prompt stops at an image's span until it is given the rows for that.

    Requests share the slots evenly, and a sequence may pass an older one that does not fit yet. The oldest
    running sequence gives way only to one that is older still, and one sequence always fits the caches. So
    every sequence ends.
    """

    def __init__(
        self,
        capacity: Capacity,
        caches: CacheManager,
        *,
        encoder_only: bool = False,
        whole_spans: bool = False,
        doubling_depth: float = math.inf,
    ) -> None:
        """With `encoder_only`, each sequence runs in one step, and `caches` must share no prefix.

        With `whole_spans`, no chunk ends inside an image's span, whose rows attend to each other both ways.
        """
        assert not encoder_only or min(capacity.tokens, capacity.outputs) >= capacity.context
        assert min(capacity.tokens, capacity.outputs) >= capacity.sequences
        self._capacity = capacity
        self.budget = TokenBudget(doubling_depth)
        self._encoder_only = encoder_only
        self._whole_spans = whole_spans
        self.caches = caches
        self.is_hurried = False  # another model waits for the cores, so steps are to be short
        self.running: list[Sequence] = []  # in order of arrival
        self.waiting: list[Sequence] = []  # likewise, so the preempted keep their places
        self._before_images: list[Sequence] = []  # the last step's prompts that had spans still to compute
        self._arrivals = self._steps = 0
        self._last_steps: dict[Hashable, int] = {}  # of an encoder's running requests
        self._spare_bytes = 0  # of the caches, once the running sequences have room for all their tokens
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0  # since the start

    def add(self, sequence: Sequence) -> None:
        assert 0 < len(sequence.tokens) <= self._capacity.context
        sequence.arrival = self._arrivals
        self._arrivals += 1
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.caches.release(sequence)
            sequence.drop_rows(len(sequence.tokens))
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[ScheduledChunk]:
        """Plans a step. It is empty only while every sequence is blocked, or waits for pages or for rows."""
        if len(self.running) == 1 and not self.waiting and self._just_decodes(only := self.running[0]):
            self._steps = only.last_step = self._steps + 1
            return [ScheduledChunk(only, _chunk(only, only.tokens[-1:], 1))]
        self.caches.load_from_store()
        self._preempt_for_running()
        self._admit_waiting()
        self._steps += 1
        counts = self._encoder_token_counts() if self._encoder_only else self._token_counts()
        step = []
        spare_outputs = self._capacity.outputs - len(counts)  # one row is set aside for each
        for sequence, num_tokens in counts.items():
            sequence.last_step = self._steps
            start = sequence.num_computed
            end = min(start + num_tokens, sequence.logits_start + 1 + spare_outputs)
            outputs = max(0, end - sequence.logits_start)
            spare_outputs -= max(0, outputs - 1)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = start
                self.prompt_tokens += len(sequence.tokens)
                self.cached_tokens += start
            self._spare_bytes = self.caches.extend(sequence, end, self._spare_bytes)
            step.append(ScheduledChunk(sequence, _chunk(sequence, sequence.tokens[start:end], outputs)))
        return self._with_drafts(step, spare_outputs) if len(step) <= MOST_DRAFTING else step

    def complete(self, step: list[ScheduledChunk], seconds: float) -> None:
        """Records that a step has run. Its draft tokens do not count as computed yet."""
        for sequence, chunk, drafts in step:
            self.caches.advance(sequence, len(chunk.tokens) - drafts)
            sequence.logits_start += chunk.outputs - drafts
            if sequence.spans:
                sequence.drop_rows(sequence.num_computed)
        self.budget.record([scheduled.chunk for scheduled in step], seconds)

    def tower_work(self) -> tuple[list[Sequence], float]:
        """Returns the prompts that may want images' rows for the next step, and the seconds to spend on them.

        Those are not the prompts that will find the images' pages in the prefix cache.
        """
        prompts = [sequence for sequence in self._before_images if sequence in self.running]
        if not prompts:
            return [], 0
        has_streams = any(sequence.num_uncomputed == 1 for sequence in self.running)
        return prompts, self.budget.tower_seconds(is_hurried=has_streams or self.is_hurried)

    def accept_drafts(self, sequence: Sequence) -> None:
        """Counts all but the last of the new tokens as computed, since they matched their drafts."""
        self.caches.advance(sequence, sequence.num_uncomputed - 1)
        sequence.logits_start = sequence.num_computed
        self.caches.trim(sequence)

    def _just_decodes(self, sequence: Sequence) -> bool:
        """Says whether a sequence from the last step adds one token of its reply to a page that it has.

        If it is alone, nothing is left to decide, and deciding would take 2% of a small model's step.
        """
        position = sequence.num_computed
        return (
            sequence.last_step == self._steps
            and sequence.prompt_length <= position == sequence.logits_start == len(sequence.tokens) - 1
            and position % PAGE_SIZE != 0
            and not (sequence.drafts or sequence.blocked or self._before_images or self.caches.has_states)
        )

    def _with_drafts(self, step: list[ScheduledChunk], spare_outputs: int) -> list[ScheduledChunk]:
        """Adds draft tokens to a step of decodes. They take only rows and slots that nobody else needs."""
        if any(scheduled.sequence.num_uncomputed > 1 for scheduled in step):
            return step
        spare = min(min(MOST_ROWS_WITH_DRAFTS, self._capacity.tokens) - len(step), spare_outputs)
        for number, (sequence, chunk, _) in enumerate(step):
            if drafts := self._extend_for_drafts(sequence, spare // len(step)):
                longer = _chunk(sequence, [*chunk.tokens, *drafts], 1 + len(drafts))
                step[number] = ScheduledChunk(sequence, longer, len(drafts))
        return step

    def _extend_for_drafts(self, sequence: Sequence, most: int) -> list[int]:
        """Gives a sequence room for as many of its drafts as fit, and returns those."""
        drafts = sequence.drafts[: min(most, self._capacity.context - len(sequence.tokens))]
        for count in range(len(drafts)):
            position = len(sequence.tokens) + count
            if (cost := self.caches.draft_cost(position)) > self._spare_bytes:
                return drafts[:count]
            self._spare_bytes -= cost
            self.caches.extend_for_draft(sequence, position)
        return drafts

    def _preempt_for_running(self) -> None:
        """Preempts until there is room for all the tokens that the running sequences have."""
        for sequence in self.running:
            if sequence.num_uncomputed > 1:
                self.caches.take_cached_prefix(sequence)
        self._spare_bytes = self.caches.spare(self.running)
        while self._spare_bytes < 0:
            self._preempt((self._spare_siblings(1) or self.running[-1:])[0])

    def _admit_waiting(self) -> None:
        """Admits sequences: first for the request that has the fewest running, and then for the oldest."""
        if not self.waiting:
            return
        queues = fairness.by_request(self.waiting)
        sizes = Counter(sequence.group for sequence in self.running)
        turns = [(sizes[group], queue[0].arrival, queue) for group, queue in queues.items()]
        heapify(turns)
        lookups = _MOST_LOOKUPS
        while turns:
            size, _, queue = heappop(turns)
            if lookups <= 0 and self.caches.cost(queue[0], look_up=False) > self._spare_bytes:
                continue
            if self._make_room(queue[0], size):
                self._admit(queue.pop(0))
                if queue:
                    heappush(turns, (size + 1, queue[0].arrival, queue))
            elif len(self.running) == self._capacity.sequences and lookups <= 0:
                return
            else:
                lookups -= 1

    def _make_room(self, sequence: Sequence, siblings_running: int) -> bool:
        """Preempts those with a weaker claim until the sequence fits, or nobody if that frees too little."""
        if self._fits(sequence):
            return True
        victims = dict.fromkeys(self._spare_siblings(siblings_running + 1))
        if not siblings_running:  # those that passed it
            victims |= dict.fromkeys(
                each for each in reversed(self.running) if each.arrival > sequence.arrival
            )
        survivors = [each for each in self.running if each not in victims]
        if not victims or not self.caches.would_fit(sequence, survivors):
            return False
        for victim in victims:
            self._preempt(victim)
            if self._fits(sequence):
                return True
        return False

    def _spare_siblings(self, kept: int) -> list[Sequence]:
        """Lists all but the first `kept` running sequences of each request, the largest's newest first."""
        groups = fairness.by_request(self.running).values()
        ranked = [(rank, each.arrival, each) for group in groups for rank, each in enumerate(group[kept:])]
        return [sequence for _, _, sequence in sorted(ranked, reverse=True)]

    def _fits(self, sequence: Sequence) -> bool:
        has_slot = len(self.running) < self._capacity.sequences
        return has_slot and self.caches.cost(sequence) <= self._spare_bytes

    def _admit(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_ARRIVAL)
        self._spare_bytes -= self.caches.cost(sequence)
        self.caches.admit(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a sequence's slots and sends it back to wait. What is evicted meanwhile is recomputed."""
        self.remove(sequence)
        insort(self.waiting, sequence, key=_ARRIVAL)
        self._spare_bytes = self.caches.spare(self.running)
        self.preemptions += 1

    def _token_counts(self) -> dict[Sequence, int]:
        """Says how many tokens each sequence computes: one for a decode, and a chunk for a prefill."""
        ready = self._ready()
        decodes = fairness.decodes(ready)
        counts = dict.fromkeys(decodes, 1)
        prompts = [sequence for sequence in ready if sequence.num_uncomputed > 1]
        if self._whole_spans:
            counts |= _first_whole_span(prompts)
            prompts = [sequence for sequence in prompts if not sequence.span_at(sequence.num_computed)]
        if prompts:
            depth = max(sequence.num_computed for sequence in prompts)
            depths = [sequence.num_computed for sequence in decodes]
            tokens = self.budget.prompt_tokens(depths, depth, is_hurried=self.is_hurried)
            tokens = min(tokens, self._capacity.tokens - sum(counts.values()))
            decoding = {sequence.group for sequence in decodes}
            chunks = fairness.prefill_chunks(prompts, tokens, self.budget.request_tokens, decoding)
            counts |= _cut_before_spans(chunks) if self._whole_spans else chunks
        return counts

    def _encoder_token_counts(self) -> dict[Sequence, int]:
        """Picks the inputs that an encoder computes in this step, each of them whole."""
        room = min(self._capacity.tokens, self._capacity.outputs)
        if self.is_hurried:
            longest = max((each.num_uncomputed for each in self.running), default=0)
            room = min(room, max(longest, self.budget.prompt_tokens([], longest // 2, is_hurried=True)))
        picked = fairness.encoder_inputs(self.running, room, self._last_steps)
        self._last_steps = {each.group: self._last_steps.get(each.group, -1) for each in self.running}
        self._last_steps |= {each.group: self._steps for each in picked}
        return {sequence: sequence.num_uncomputed for sequence in picked}

    def _ready(self) -> list[Sequence]:
        """Lists the running sequences that can take a step.

        Of those that need the same pages next, the oldest computes them, and the rest then find them cached.
        """
        ready = []
        leaders: list[Sequence] = []
        self._before_images = []
        for sequence in self.running:
            if sequence.blocked or self.caches.is_loading(sequence):
                continue
            if sequence.num_uncomputed > 1 and self.caches.prefix_cache:
                if any(self.caches.follow(sequence, leader) for leader in leaders):
                    continue
                leaders.append(sequence)
            if sequence.spans and sequence.spans[-1].stop > sequence.num_computed:
                self._before_images.append(sequence)
                if not sequence.num_ready:
                    continue
            ready.append(sequence)
        return ready


def _first_whole_span(prompts: list[Sequence]) -> dict[Sequence, int]:
    """Gives the oldest prompt that has come to a span all of it, whatever the budget."""
    for sequence in prompts:
        if span := sequence.span_at(sequence.num_computed):
            return {sequence: span.stop - sequence.num_computed}
    return {}


def _cut_before_spans(counts: dict[Sequence, int]) -> dict[Sequence, int]:
    """Ends each chunk that would end inside a span at that span's start. The chunks start outside any."""
    spans = {sequence: sequence.span_at(sequence.num_computed + count) for sequence, count in counts.items()}
    return counts | {sequence: span.start - sequence.num_computed for sequence, span in spans.items() if span}


def _chunk(sequence: Sequence, tokens: list[int], outputs: int) -> Chunk:
    return Chunk(
        tokens,
        sequence.num_computed,
        sequence.pages,
        outputs,
        sequence.second_text,
        sequence.window_pages,
        sequence.state,
        sequence.saves,
        images=sequence.spans,
    )
