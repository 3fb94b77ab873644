"""The engine's core, whose step schedules, runs the model, samples and detokenizes.

It is synchronous, and one thread owns it.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from octavo.model.backends import Backend
from octavo.model.errors import BackendLost
from octavo.model.loader import Model
from octavo.server.engine.blocked import BlockedChoices, Outcome
from octavo.server.engine.choice import Choice
from octavo.server.engine.draft_model import DraftModel
from octavo.server.engine.pooling import Pooling
from octavo.server.engine.request import Delta, Event, Request
from octavo.server.engine.tower_runner import TowerRunner
from octavo.server.errors import RequestError
from octavo.server.scheduling.caches.manager import CacheManager
from octavo.server.scheduling.caches.pool import SlotStore
from octavo.server.scheduling.scheduler import MOST_DRAFTING, Scheduler
from octavo.server.scheduling.sequence import Sequence

log = logging.getLogger("octavo")

# How long a step waits for grammars' workers, unless it took longer itself. The late miss the next step.
_GRAMMAR_PATIENCE_SECONDS = 0.01


@dataclass
class _RequestState:
    """How far a request has come."""

    started: int = 0  # of the request's choices
    live: dict[Sequence, None] = field(default_factory=dict)  # oldest first


class Load(NamedTuple):
    """Counts of requests, for admission and the metrics."""

    running: int
    paused: int
    room: int  # those running, and as many more as could begin at once


class Engine:
    def __init__(
        self,
        backend: Backend,
        model: Model,
        prefix_cache: bool = True,
        speculates: bool = True,
        store: SlotStore | None = None,
        draft_model: DraftModel | None = None,
        tower: TowerRunner | None = None,
    ) -> None:
        self.backend = backend
        self._model = model
        self.draft_model = draft_model
        self.tower = tower
        self.speculates = speculates
        # Counts of tokens, since the start.
        self.generated = 0
        self.drafted = 0
        self.accepted = 0
        plan = model.plan
        capacity = backend.capacity
        slot_bytes = capacity.slot_bytes(plan.caches)
        caches = CacheManager(capacity, slot_bytes, prefix_cache and plan.causal, store, backend.discard_slot)
        self.scheduler = Scheduler(
            capacity,
            caches,
            encoder_only=not plan.causal,
            whole_spans=bool(model.vision and model.vision.two_sided),
            doubling_depth=plan.doubling_depth,
        )
        self._choices: dict[Sequence, Choice | Pooling] = {}
        self._requests: dict[Request, _RequestState] = {}
        self._unstarted: dict[Request, None] = {}  # those with choices still to make, oldest first
        self._paused: dict[Request, _RequestState] = {}
        self._blocked = BlockedChoices()
        self._drafting: set[Sequence] = set()  # those that have drafts in this step
        self._left_waiting = False  # by the last step, for lack of slots or pages

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def load(self) -> Load:
        scheduler = self.scheduler
        running = len({sequence.group for sequence in scheduler.running})
        is_full = self._left_waiting and scheduler.waiting
        free = 0 if is_full else self.backend.capacity.sequences - len(scheduler.running)
        return Load(running, len(self._paused), running + free)

    def add(self, request: Request) -> None:
        self._requests[request] = _RequestState()
        self._unstarted[request] = None

    def abort(self, request: Request) -> None:
        """Ends a request and frees its pages at once. It may have ended already."""
        self.pause(request)
        for sequence in self._paused.pop(request, _RequestState()).live:
            del self._choices[sequence]

    def pause(self, request: Request) -> None:
        """Takes away the request's slots and pages, as preemption does, until `resume`. It may have ended."""
        if request in self._requests:
            self._unstarted.pop(request, None)
            state = self._paused[request] = self._requests.pop(request)
            for sequence in state.live:
                self._unschedule(sequence)
            if request.grammar:
                self._blocked.drop(request.grammar)
                request.grammar.release()

    def resume(self, request: Request) -> None:
        if request in self._paused:
            state = self._requests[request] = self._paused.pop(request)
            self._unstarted[request] = None
            for sequence in state.live:
                self.scheduler.add(sequence)
                self._note_if_blocked(self._choices[sequence])

    def step(self, *, is_hurried: bool = False) -> list[Event]:
        """Schedules, runs one batch, samples and detokenizes. Call it only while `busy`.

        A step that `is_hurried` is kept short, because another model's engine waits for the cores.
        """
        self.scheduler.is_hurried = is_hurried
        events = self._start_choices()
        if self._blocked:
            events += self._unblock(self._blocked.answered())
        if self.tower:
            events += self._read_images(self.tower)
        if self.draft_model and self.speculates:
            self.draft_model.propose(self._draftable())
        step = self.scheduler.schedule()
        self._left_waiting = bool(self.scheduler.waiting)
        if not step:
            return events + self._unblock(self._blocked.answered(_GRAMMAR_PATIENCE_SECONDS))
        started = time.perf_counter()
        try:
            logits = self.backend.forward([work.chunk for work in step])
        except BaseException as error:
            requests = dict.fromkeys(self._choices[work.sequence].request for work in step)
            return events + [self._fail(request, error) for request in requests]
        seconds = time.perf_counter() - started
        self.scheduler.complete(step, seconds)
        if self.draft_model:
            self.draft_model.record_step(step, seconds)

        self._drafting = {work.sequence for work in step if work.drafts}
        row = 0
        for sequence, chunk, drafts in step:
            row += chunk.outputs
            self.drafted += drafts
            # A sequence is gone if another choice of its request has just failed.
            if chunk.outputs and sequence in self._choices:
                choice = self._choices[sequence]
                takes_hidden = choice.request.task == "embed" or choice.request.head
                rows = self.backend.hidden() if takes_hidden else logits
                events += self._advance(choice, partial(choice.advance, rows[row - chunk.outputs : row]))
        if self._blocked:
            events += self._unblock(self._blocked.awaited(max(_GRAMMAR_PATIENCE_SECONDS, seconds)))
        for sequence in self._drafting & self._choices.keys():
            self._accept_drafts(sequence)
        self._drafting.clear()
        return events

    def _read_images(self, tower: TowerRunner) -> list[Event]:
        """Gives the vision tower its share of the step."""
        sequences, seconds = self.scheduler.tower_work()
        failures = tower.supply({each: self._choices[each].request.tiles for each in sequences}, seconds)
        errors = {self._choices[sequence].request: error for sequence, error in failures}
        return [self._fail(request, error) for request, error in errors.items()]

    def _draftable(self) -> list[Choice]:
        """Lists the choices of the next step, if that is only a few decodes."""
        running = self.scheduler.running
        if len(running) > MOST_DRAFTING or self.scheduler.waiting:
            return []
        choices = [self._choices[each] for each in running if each.num_uncomputed == 1 and not each.blocked]
        return [each for each in choices if isinstance(each, Choice)] if len(choices) == len(running) else []

    def _start_choices(self) -> list[Event]:
        """Makes choices for each request's share of the slots, and for any slots that are left over.

        No more exist than could run, so a request for thousands takes no more memory or time.
        """
        if not self._unstarted:
            return []
        slots = self.backend.capacity.sequences
        share = max(1, slots // len(self._requests))
        events = [
            event for request in list(self._unstarted) for event in self._start_choices_of(request, share)
        ]
        for request in list(self._unstarted):
            if (spare := slots - len(self.scheduler.running) - len(self.scheduler.waiting)) <= 0:
                break
            events += self._start_choices_of(request, len(self._requests[request].live) + spare)
        return events

    def _start_choices_of(self, request: Request, most_live: int) -> list[Event]:
        state = self._requests[request]
        while state.started < request.num_choices and len(state.live) < most_live:
            try:
                choice = self._make_choice(request, state.started)
            except BaseException as error:
                return [self._fail(request, error)]
            state.started += 1
            state.live[choice.sequence] = None
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)
        if state.started == request.num_choices:
            del self._unstarted[request]
        return []

    def _make_choice(self, request: Request, index: int) -> Choice | Pooling:
        if request.task == "generate":
            return Choice(request, index, self._model.tokenizer, self.backend, self.speculates)
        return Pooling(request, index)

    def _advance(self, choice: Choice | Pooling, advance: Callable[[], Delta]) -> list[Event]:
        """Calls a method of the choice that may add tokens, and acts on the outcome."""
        sequence = choice.sequence
        known = len(sequence.tokens)
        try:
            delta = advance()
        except BaseException as error:
            return [self._fail(choice.request, error)]
        self.generated += len(sequence.tokens) - known
        if delta.finish_reason:
            self._remove(sequence)
        else:
            self._note_if_blocked(choice)
        return [(choice.request, delta)] if delta else []

    def _accept_drafts(self, sequence: Sequence) -> None:
        choice = self._choices[sequence]
        assert isinstance(choice, Choice)
        choice.reject_drafts()
        self.accepted += sequence.num_uncomputed - 1
        self.scheduler.accept_drafts(sequence)

    def _note_if_blocked(self, choice: Choice | Pooling) -> None:
        if choice.sequence.blocked and isinstance(choice, Choice):
            self._blocked.add(choice)

    def _unblock(self, outcomes: Iterable[Outcome]) -> list[Event]:
        events: list[Event] = []
        for choice, error in outcomes:
            if error is not None:
                events.append(self._fail(choice.request, error))
            elif choice.sequence in self._choices:
                events += self._advance(choice, choice.proceed)
        return events

    def _fail(self, request: Request, error: BaseException) -> Event:
        """Aborts a request with an error. A Rust library's panic is no Exception, but comes here too."""
        self.abort(request)
        if isinstance(error, KeyboardInterrupt | SystemExit | BackendLost):
            raise error
        if isinstance(error, RequestError):
            return request, error
        log.error("A request failed in the engine", exc_info=error)
        return request, RequestError("The engine failed on this request. Its log has the cause.", status=500)

    def _unschedule(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        if self.draft_model:
            self.draft_model.forget(sequence)

    def _remove(self, sequence: Sequence) -> None:
        if sequence in self._drafting:  # so that the prefix cache gets the pages that its drafts filled
            self._accept_drafts(sequence)
        choice = self._choices.pop(sequence)
        if isinstance(choice, Choice):
            choice.close()
        self._unschedule(sequence)
        request = choice.request
        live = self._requests[request].live
        del live[sequence]
        if not live and request not in self._unstarted:
            del self._requests[request]
            if request.grammar:
                request.grammar.release()
