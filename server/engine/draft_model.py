"""Speculative decoding with a draft model: a small model guesses a sequence's next tokens, one step each.

The engine verifies them as it does any draft, so they change only the speed. The draft model follows each
sequence in a *shadow*, which has caches of its own. It reads a prompt only once the reply has begun.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from octavo.model.backends import Backend
from octavo.model.loader import Model
from octavo.model.plan.batch import Chunk
from octavo.model.weights.types import Floats
from octavo.server.decoding.drafts.payoff import Payoff
from octavo.server.engine.choice import Choice
from octavo.server.scheduling.budget import TokenBudget
from octavo.server.scheduling.caches.manager import CacheManager
from octavo.server.scheduling.scheduler import MOST_ROWS_WITH_DRAFTS, ScheduledChunk
from octavo.server.scheduling.sequence import Sequence

_STEPS_BETWEEN_TRIALS = 16  # while guesses do not pay, a trial is made so often, to see if that has changed
_TRUSTED_DRAFT = 3  # tokens. A lookup that proposes so many is surer than the model, and costs nothing.
# Reading a prompt pays only if the reply turns out long. So it may take this share of the time that the
# served model has spent on the sequence, and no reply is much slower for it.
_READING_SHARE = 0.04
_FREE_BACKLOG = 64  # tokens. So few are read at once, since a shadow falls behind by some in any reply.


@dataclass
class _Shadow:
    sequence: Sequence
    # The last draft's tokens, each with its probability. The caches have those that were fed back.
    guesses: list[tuple[int, float]] = field(default_factory=list)
    num_fed: int = 0
    idle_steps: int = 0


class DraftModel:
    def __init__(self, backend: Backend, model: Model, target_vocab_size: int, *, prefix_cache: bool) -> None:
        self.backend = backend
        self.model = model
        capacity = backend.capacity
        self.caches = CacheManager(
            capacity, capacity.slot_bytes(model.plan.caches), prefix_cache, discard=backend.discard_slot
        )
        self._vocab_size = min(model.plan.vocab_size, target_vocab_size)  # they may be padded differently
        self._budget = TokenBudget(model.plan.doubling_depth)
        self._payoff = Payoff(MOST_ROWS_WITH_DRAFTS)
        self._shadows: dict[Sequence, _Shadow] = {}
        self._reading_seconds: defaultdict[Sequence, float] = defaultdict(float)  # that each has left

    def propose(self, choices: list[Choice]) -> None:
        """Gives drafts to the sequences of a step that has only these decodes."""
        for choice in choices:
            sequence = choice.sequence
            share = MOST_ROWS_WITH_DRAFTS // len(choices) - 1  # the scheduler cuts any draft to this
            most = min(share, choice.room_for_drafts, self.backend.capacity.context - len(sequence.tokens))
            if len(sequence.tokens) == sequence.prompt_length or most < 1:
                continue
            shadow = self._shadow_of(sequence)
            if shadow and shadow.sequence.num_uncomputed and len(sequence.drafts) < _TRUSTED_DRAFT:
                others = (other.sequence for other in choices if other is not choice)
                rows = len(choices) + sum(min(len(other.drafts), share) for other in others)
                sequence.drafts = self._draft(shadow, choice, most, rows, len(choices)) or sequence.drafts

    def record_step(self, step: list[ScheduledChunk], seconds: float) -> None:
        """Counts a step of the served model, and learns from it if it had only decodes and their drafts."""
        for work in step:
            self._reading_seconds[work.sequence] += _READING_SHARE * seconds
        rows = sum(len(work.chunk.tokens) for work in step)
        if rows == sum(1 + work.drafts for work in step) <= MOST_ROWS_WITH_DRAFTS:
            self._payoff.record_step(rows, len(step), seconds)

    def forget(self, sequence: Sequence) -> None:
        self._reading_seconds.pop(sequence, None)
        if shadow := self._shadows.pop(sequence, None):
            self.caches.release(shadow.sequence)

    def _shadow_of(self, sequence: Sequence) -> _Shadow | None:
        """Returns a sequence's shadow with the same tokens, unless there is no room for it."""
        if shadow := self._shadows.get(sequence):
            self._take_tokens(shadow, sequence.tokens[len(shadow.sequence.tokens) :])
        else:
            shadow = _Shadow(sequence.copy())
            if self.caches.cost(shadow.sequence) > self._spare_bytes():
                return None
            self._shadows[sequence] = shadow
            self.caches.admit(shadow.sequence)
        if self._spare_bytes() < 0:
            self.forget(sequence)
            return None
        return shadow

    def _take_tokens(self, shadow: _Shadow, tokens: list[int]) -> None:
        """Appends the real tokens, keeps what was computed of the right guesses, and drops the rest."""
        right = 0
        for (guess, confidence), token in zip(shadow.guesses, tokens, strict=False):
            self._payoff.record_guess(confidence, guess == token)
            if guess != token:
                break
            right += 1
        sequence = shadow.sequence
        sequence.tokens += tokens
        sequence.logits_start = len(sequence.tokens) - 1
        # The last token was no draft. It must stay uncomputed, since its logits are wanted.
        accepted = max(0, min(right, len(tokens) - 1))
        self._payoff.record_accepted(accepted)
        self.caches.advance(sequence, min(accepted, shadow.num_fed))
        self.caches.trim(sequence)
        shadow.guesses = []
        shadow.num_fed = 0

    def _draft(self, shadow: _Shadow, choice: Choice, most: int, rows: int, sequences: int) -> list[int]:
        payoff = self._payoff
        shadow.idle_steps += 1
        is_trial = not payoff.is_worth_guessing(1, rows, sequences)
        if is_trial and shadow.idle_steps < _STEPS_BETWEEN_TRIALS:
            return []
        is_reading = shadow.sequence.num_uncomputed > _FREE_BACKLOG
        if is_reading and self._reading_seconds[choice.sequence] <= 0:
            return []
        shadow.idle_steps = 0
        started = time.perf_counter()
        logits = self._catch_up(shadow.sequence)
        if is_reading:
            self._reading_seconds[choice.sequence] -= time.perf_counter() - started
        guesser = choice.guesser(self.backend.softmax)
        drafts: list[int] = []
        chance = 1.0
        while logits is not None and len(drafts) < most:
            token, confidence = guesser.guess(logits)
            shadow.guesses.append((token, confidence))
            chance *= payoff.acceptance(confidence)
            if token >= self._vocab_size or not payoff.is_worth_verifying(
                chance, rows + len(drafts), sequences
            ):
                break
            drafts.append(token)
            if len(drafts) == most:
                break
            # A trial starts by catching up, so only its second guess times a step of the draft model.
            must_time = is_trial and len(drafts) == 1
            if not (must_time or payoff.is_worth_guessing(chance, rows + len(drafts), sequences)):
                break
            logits = self._feed(shadow, token)
        return drafts

    def _catch_up(self, sequence: Sequence) -> Floats | None:
        """Computes a chunk of what the shadow lacks, and returns the last token's logits if that was all."""
        start = sequence.num_computed
        count = min(self._budget.prompt_tokens([start], start), self.backend.capacity.tokens)
        tokens = sequence.tokens[start : start + count]
        is_all = len(tokens) == sequence.num_uncomputed
        self.caches.extend(sequence, start + len(tokens), self._spare_bytes())
        logits = self._forward(sequence, tokens, start, sequence.state, sequence.saves, outputs=int(is_all))
        self.caches.advance(sequence, len(tokens))
        return logits[0] if is_all else None

    def _feed(self, shadow: _Shadow, token: int) -> Floats | None:
        """Computes a guess after the others, as a draft that can be taken back, and returns its logits."""
        sequence = shadow.sequence
        position = len(sequence.tokens) + shadow.num_fed
        if self.caches.draft_cost(position) > self._spare_bytes():
            return None
        state = sequence.saves[-1][1] if sequence.saves else sequence.state
        self.caches.extend_for_draft(sequence, position)
        shadow.num_fed += 1
        return self._forward(sequence, [token], position, state, sequence.saves[-1:], outputs=1).ravel()

    def _forward(
        self,
        sequence: Sequence,
        tokens: list[int],
        start: int,
        state: int,
        saves: list[tuple[int, int]],
        outputs: int,
    ) -> Floats:
        known = [token if token < self._vocab_size else 0 for token in tokens]
        chunk = Chunk(known, start, sequence.pages, outputs, None, sequence.window_pages, state, saves)
        started = time.perf_counter()
        logits = self.backend.forward([chunk])
        seconds = time.perf_counter() - started
        self._budget.record([chunk], seconds)
        if len(tokens) <= 2:
            self._payoff.record_draft_step(seconds)
        return logits

    def _spare_bytes(self) -> int:
        return self.caches.spare(shadow.sequence for shadow in self._shadows.values())
