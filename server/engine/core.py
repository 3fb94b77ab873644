"""The engine: add, abort, step. It is synchronous, and one thread owns it."""

import logging
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.model.backends import Backend
from octavo.model.errors import BackendLost
from octavo.model.loader import Model
from octavo.model.quant import Floats
from octavo.server.engine.choice import Choice
from octavo.server.engine.pooling import Pooling
from octavo.server.engine.request import Event, Request
from octavo.server.engine.sizing import doubling_depth
from octavo.server.errors import RequestError
from octavo.server.scheduling.pages import PageStore
from octavo.server.scheduling.scheduler import Scheduler
from octavo.server.scheduling.sequence import Sequence

log = logging.getLogger("octavo")


@dataclass
class _Progress:
    started: int = 0  # of the request's choices
    live: dict[Sequence, None] = field(default_factory=dict)  # oldest first


class Load(NamedTuple):
    """Counts of requests."""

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
        store: PageStore | None = None,
    ) -> None:
        self.backend, self._model, self.speculates = backend, model, speculates
        self.generated = self.drafted = self.accepted = 0  # tokens, since the start
        self.scheduler = Scheduler(
            backend.capacity,
            prefix_cache,
            whole=not model.plan.causal,
            doubling_depth=doubling_depth(model.plan),
            store=store,
        )
        self._choices: dict[Sequence, Choice | Pooling] = {}
        self._requests: dict[Request, _Progress] = {}
        self._unstarted: dict[Request, None] = {}  # those with choices still to make, oldest first
        self._paused: dict[Request, _Progress] = {}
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
        self._requests[request] = _Progress()
        self._unstarted[request] = None

    def abort(self, request: Request) -> None:
        """Frees the request's pages at once. It may have ended already."""
        self.pause(request)
        for sequence in self._paused.pop(request, _Progress()).live:
            del self._choices[sequence]

    def pause(self, request: Request) -> None:
        """Takes away the request's slots and pages, as preemption does, until `resume`. It may have ended."""
        if request in self._requests:
            self._unstarted.pop(request, None)
            progress = self._paused[request] = self._requests.pop(request)
            for sequence in progress.live:
                self.scheduler.remove(sequence)

    def resume(self, request: Request) -> None:
        if request in self._paused:
            progress = self._requests[request] = self._paused.pop(request)
            self._unstarted[request] = None
            for sequence in progress.live:
                self.scheduler.add(sequence)

    def step(self) -> list[Event]:
        """Schedules, runs one batch, samples and detokenizes. Call it only while `busy`."""
        events = [event for request in list(self._unstarted) for event in self._start_choices(request)]
        step, self._left_waiting = self.scheduler.schedule(), bool(self.scheduler.waiting)
        if not step:
            return events
        started = time.perf_counter()
        try:
            logits = self.backend.forward([work.chunk for work in step])
        except BaseException as error:
            requests = dict.fromkeys(self._choices[work.sequence].request for work in step)
            return events + [self._fail(request, error) for request in requests]
        self.scheduler.complete(step, time.perf_counter() - started)

        row = 0
        for sequence, chunk, drafts in step:
            row += chunk.outputs
            # A sequence is gone if another choice of its request has just failed.
            if chunk.outputs and sequence in self._choices:
                choice = self._choices[sequence]
                rows = self.backend.hidden() if choice.request.task == "embed" else logits
                events += self._advance(choice, rows[row - chunk.outputs : row], drafts)
        return events

    def _start_choices(self, request: Request) -> list[Event]:
        """No more exist at a time than could run, so a request for thousands takes no more memory or time."""
        progress, capacity = self._requests[request], self.backend.capacity
        while progress.started < request.choices and len(progress.live) < capacity.sequences:
            try:
                choice = self._make_choice(request, progress.started)
            except BaseException as error:
                return [self._fail(request, error)]
            progress.started += 1
            progress.live[choice.sequence] = None
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)
        if progress.started == request.choices:
            del self._unstarted[request]
        return []

    def _make_choice(self, request: Request, index: int) -> Choice | Pooling:
        if request.task == "generate":
            return Choice(request, index, self._model.tokenizer, self.backend, self.speculates)
        return Pooling(request, index)

    def _advance(self, choice: Choice | Pooling, logits: Floats, drafts: int) -> list[Event]:
        known = len(choice.sequence.tokens)
        try:
            delta = choice.advance(logits)
        except BaseException as error:
            return [self._fail(choice.request, error)]
        self.generated += len(choice.sequence.tokens) - known
        if drafts:
            self.drafted, self.accepted = self.drafted + drafts, self.accepted + choice.sequence.gap - 1
            self.scheduler.settle(choice.sequence)
        if delta.finish_reason:
            self._remove(choice.sequence)
        return [(choice.request, delta)] if delta else []

    def _fail(self, request: Request, error: BaseException) -> Event:
        """A panic in a Rust library is no Exception, but it too is the fault of one request."""
        self.abort(request)
        if isinstance(error, KeyboardInterrupt | SystemExit | BackendLost):
            raise error
        if isinstance(error, RequestError):
            return request, error
        log.error("A request failed in the engine", exc_info=error)
        return request, RequestError("The engine failed on this request. Its log has the cause.", status=500)

    def _remove(self, sequence: Sequence) -> None:
        request = self._choices.pop(sequence).request
        self.scheduler.remove(sequence)
        live = self._requests[request].live
        del live[sequence]
        if not live and request not in self._unstarted:
            del self._requests[request]
