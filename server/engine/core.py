"""The engine: add, abort, step. It is synchronous, and one thread owns it."""

import logging
import time

from octavo.model.backends import Backend
from octavo.model.quant import Floats
from octavo.model.tokenizer import Tokenizer
from octavo.server.engine.choice import Choice
from octavo.server.engine.request import Event, Request
from octavo.server.errors import RequestError
from octavo.server.scheduling.scheduler import Scheduler
from octavo.server.scheduling.sequence import Sequence

log = logging.getLogger("octavo")


class Engine:
    def __init__(self, backend: Backend, tokenizer: Tokenizer, prefix_cache: bool = True) -> None:
        self.backend, self._tokenizer = backend, tokenizer
        self.scheduler = Scheduler(backend.capacity, prefix_cache)
        self._choices: dict[Sequence, Choice] = {}
        self._unfinished: dict[Request, set[Sequence]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._choices)

    def add(self, request: Request) -> None:
        context = self.backend.capacity.context
        choices = [Choice(request, index, self._tokenizer, context) for index in range(request.choices)]
        self._unfinished[request] = {choice.sequence for choice in choices}
        for choice in choices:
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)

    def abort(self, request: Request) -> None:
        """Frees the request's pages at once. It may have ended already."""
        for sequence in list(self._unfinished.get(request, ())):
            self._remove(sequence)

    def step(self) -> list[Event]:
        """Schedules, runs one batch, samples and detokenizes. Call it only while `busy`."""
        step, started = self.scheduler.schedule(), time.perf_counter()
        try:
            logits = self.backend.forward([work.chunk for work in step])
        except Exception as error:
            requests = dict.fromkeys(self._choices[work.sequence].request for work in step)
            return [self._fail(request, error) for request in requests]
        self.scheduler.complete(step, time.perf_counter() - started)

        events, row = [], 0
        for sequence, chunk in step:
            row += chunk.outputs
            # A sequence is gone if another choice of its request has just failed.
            if chunk.outputs and sequence in self._choices:
                events += self._advance(self._choices[sequence], logits[row - chunk.outputs : row])
        return events

    def _advance(self, choice: Choice, logits: Floats) -> list[Event]:
        try:
            delta = choice.advance(logits)
        except Exception as error:
            return [self._fail(choice.request, error)]
        if delta.finish_reason:
            self._remove(choice.sequence)
        return [(choice.request, delta)] if delta else []

    def _fail(self, request: Request, error: Exception) -> Event:
        self.abort(request)
        if isinstance(error, RequestError):
            return request, error
        log.error("A request failed in the engine", exc_info=error)
        return request, RequestError("The engine failed on this request. Its log has the cause.", status=500)

    def _remove(self, sequence: Sequence) -> None:
        request = self._choices.pop(sequence).request
        self.scheduler.remove(sequence)
        self._unfinished[request].remove(sequence)
        if not self._unfinished[request]:
            del self._unfinished[request]
