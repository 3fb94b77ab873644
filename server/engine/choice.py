"""One reply in the making. Its state lives here and not in the sequence, so preemption cannot touch it."""

from octavo.model.quant import Floats
from octavo.model.tokenizer import Tokenizer
from octavo.server.decoding.sampler import Sampler
from octavo.server.engine.request import Delta, FinishReason, Request, Usage
from octavo.server.scheduling.sequence import Sequence
from octavo.server.text.detokenizer import Detokenizer
from octavo.server.text.stops import StopFinder


class Choice:
    def __init__(self, request: Request, index: int, tokenizer: Tokenizer, context: int) -> None:
        params = request.params
        self.request, self._index = request, index
        self._prompt, self._sample = request.prompts[index // params.n], index % params.n
        self.sequence = Sequence(self._prompt)
        wanted = context if params.max_tokens is None else len(self._prompt) + params.max_tokens
        self._longest = min(wanted, context)
        self._end_tokens = frozenset() if params.ignore_eos else tokenizer.end_tokens
        self._sampler, self._stops = Sampler(params, self._sample), StopFinder(params.stop)
        starts_text = request.chat or self._prompt == [tokenizer.bos]
        self._detokenizer = Detokenizer(tokenizer, starts_text=starts_text)

    def advance(self, logits: Floats) -> Delta | None:
        """Takes the rows that the sequence wanted, [rows, vocabulary]. None if there is nothing to tell."""
        tokens = self.sequence.tokens
        if len(tokens) == self._longest:  # no token was asked for
            return self._finish("", "length")
        token = self._sampler.sample(logits[-1])
        tokens.append(token)
        if token in self._end_tokens:
            return self._finish("", "stop")
        text = self._stops.push(self._detokenizer.push(token))
        if self._stops.found or len(tokens) == self._longest:
            return self._finish(text, "length")
        return Delta(self._index, text) if text else None

    def _finish(self, text: str, reason: FinishReason) -> Delta:
        if not self._stops.found:
            text += self._stops.push(self._detokenizer.flush(), final=True)
        usage = Usage(completion_tokens=len(self.sequence.tokens) - len(self._prompt))
        if self._sample == 0:
            usage += Usage(len(self._prompt), self.sequence.cached_tokens or 0)
        return Delta(self._index, text, "stop" if self._stops.found else reason, usage)
