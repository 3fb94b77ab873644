"""One reply in the making. Its state lives here and not in the sequence, so preemption cannot touch it."""

from collections import deque

from octavo.model.backends import Backend
from octavo.model.tokenizer import Tokenizer
from octavo.model.weights.types import Floats
from octavo.server.decoding.drafts import Drafter
from octavo.server.decoding.sampling.logprobs import Score, score
from octavo.server.decoding.sampling.sampler import Sampler
from octavo.server.engine.logprob_aligner import LogprobAligner
from octavo.server.engine.request import Delta, FinishReason, Request, Usage, merge, merge_calls
from octavo.server.scheduling.sequence import Sequence
from octavo.server.text.detokenizer import Detokenizer, utf8_decoder
from octavo.server.text.reply_formats.parser import ReplyParser
from octavo.server.text.reply_formats.reply_form import AT_ONCE
from octavo.server.text.stops import StopFinder


class Choice:
    """A token goes through the detokenizer, the parser and, if it is content, the stop finder."""

    def __init__(
        self, request: Request, index: int, tokenizer: Tokenizer, backend: Backend, drafts: bool
    ) -> None:
        params, context = request.params, backend.capacity.context
        self.request, self.index, self._tokenizer = request, index, tokenizer
        self._prompt, self._sample = request.prompts[index // params.n], index % params.n
        self._echo = request.echoes[index // params.n] if request.echoes else ""
        scored = request.echoes is not None and request.logprobs is not None
        self._prompt_scores: list[Score | None] | None = [None] if scored else None
        self.sequence = Sequence(
            self._prompt, logits_start=0 if scored else None, salt=params.cache_salt, group=request
        )
        wanted = context if params.max_tokens is None else len(self._prompt) + params.max_tokens
        self._longest = min(wanted, context)

        self._end_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else tokenizer.end_tokens)}
        self._matcher = request.grammar.start(index) if request.grammar else None
        self._sampler = Sampler(
            params, self._sample, self._prompt, backend.softmax, self._end_tokens, self._matcher
        )
        self._undelivered: bytes | None = None  # the last token's text, until the grammar has seen the token
        self._drafted_rows: deque[tuple[int, Floats]] = deque()  # each draft, and the logits that follow it
        # A grammar has seen any first space, and may depend on it.
        starts_text = (request.chat or self._prompt == [tokenizer.bos]) and not request.form.structured
        self._detokenizer = Detokenizer(tokenizer, starts_text=starts_text, shown=request.shown)
        self._parser, self._stops, self._utf8 = (
            ReplyParser(request.form),
            StopFinder(params.stop, request.stop_tokens),
            utf8_decoder(),
        )
        self._aligner = LogprobAligner()
        self._drafter = Drafter(self._prompt, request.prediction) if drafts else None
        self._content_bytes = self._reasoning_tokens = 0

    def advance(self, logits: Floats) -> Delta:
        """Takes the rows that the sequence wanted, [rows, vocabulary]. The delta may be empty."""
        if self._prompt_scores is not None:
            self._score_prompt(self._prompt_scores, logits)
            if self.sequence.num_uncomputed:
                return Delta(self.index)
            logits = logits[-1:]
        sequence = self.sequence
        if len(sequence.tokens) == self._longest:  # no token was asked for
            return self._delta(b"", "length")

        self._drafted_rows = deque(zip(sequence.drafts, logits[1:], strict=False))
        sequence.drafts = []
        self._sample_from(logits[0])
        return self.proceed()

    def proceed(self) -> Delta:
        """Goes on until the rows are used up or the grammar must be waited for, which blocks the sequence."""
        sequence = self.sequence
        deltas: list[Delta] = []
        while not (self._matcher and self._matcher.waiting):
            if self._undelivered is not None:
                deltas.append(self._deliver(self._undelivered))
                if deltas[-1].finish_reason:
                    break
            elif self._drafted_rows and self._drafted_rows[0][0] == sequence.tokens[-1]:
                self._sample_from(self._drafted_rows.popleft()[1])
            else:
                self.drop_rows()
                sequence.drafts = self._guesses()[: self._longest - len(sequence.tokens) - 1]
                break
        sequence.blocked = self._matcher is not None and self._matcher.waiting
        return deltas[0] if len(deltas) == 1 else merge(deltas)[0] if deltas else Delta(self.index)

    def drop_rows(self) -> None:
        """Gives up the drafts that are left, whose logits the next step overwrites."""
        self._drafted_rows.clear()

    def close(self) -> None:
        if self._matcher:
            self._matcher.close()

    def _sample_from(self, logits: Floats) -> None:
        alternatives = self.request.logprobs
        token = self._sampler.sample(logits if alternatives is None else logits.copy())
        self.sequence.tokens.append(token)
        if self._drafter:
            self._drafter.record(token)
        is_end = token in self._end_tokens
        if self._matcher and not is_end:
            self._matcher.advance(token)
        self._undelivered = b"" if is_end else self._detokenizer.push(token)
        if alternatives is not None:
            self._aligner.add(token, self._undelivered, score(logits, token, alternatives), ends=is_end)

    def _deliver(self, piece: bytes) -> Delta:
        self._undelivered = None
        tokens = self.sequence.tokens
        if tokens[-1] in self._end_tokens or (self._matcher and self._matcher.complete):
            return self._delta(piece, "stop")
        return self._delta(piece, "length" if len(tokens) == self._longest else None)

    def _guesses(self) -> list[int]:
        if self._drafter is None:
            return []
        return (self._matcher.allowed.forced if self._matcher else []) or self._drafter.propose()

    def _score_prompt(self, scores: list[Score | None], logits: Floats) -> None:
        """Rows come a step's worth at a time, and only their scores are kept."""
        for row, token in zip(logits, self._prompt[len(scores) : len(scores) + len(logits)], strict=False):
            scores.append(score(row, token, self.request.logprobs or 0))
        if self.sequence.num_uncomputed == 0:
            pieces = self._tokenizer.pieces_of(self._prompt, self._echo)
            for token, piece, scored in zip(self._prompt, pieces, scores, strict=True):
                self._aligner.add(token, piece, scored)
            self._aligner.start_reply(len(self._echo))
            self._prompt_scores = None

    def _delta(self, piece: bytes, reason: FinishReason | None) -> Delta:
        was_reasoning = self._parser.reasoning
        parts = self._parser.push(piece, final=reason is not None)
        if was_reasoning or self._parser.reasoning:
            self._reasoning_tokens += 1
            if self._matcher and self._reasoning_tokens == 1 and reason is None:
                self._matcher.rule_out(AT_ONCE)
        generated, content = len(self.sequence.tokens) - len(self._prompt), parts.content
        # No more content follows a call, so what was held back can go out ahead of it.
        last_content = reason is not None or self._parser.calls > 0
        if generated > self.request.params.min_tokens:
            is_unspelt = not piece and not self._parser.reasoning and not self._parser.calls
            unspelt = self.sequence.tokens[-1] if is_unspelt else None
            content = self._stops.push(content, unspelt, final=last_content)
        if self._stops.found:
            reason, last_content, parts.calls = "stop", True, []
        elif reason == "stop" and self._parser.calls:
            reason = "tool_calls"

        text, self._echo = self._echo + self._utf8.decode(content, final=last_content), ""
        delta = Delta(self.index, text, parts.reasoning, parts.calls and merge_calls(parts.calls))
        self._content_bytes += len(content)
        if self.request.logprobs is not None and self.request.chat:
            start = self._parser.content_start
            delta.logprobs = self._aligner.take_within(start, start + self._content_bytes, final=last_content)
        elif self.request.logprobs is not None:
            delta.logprobs = self._aligner.take_all()
        if reason:
            prompt = (len(self._prompt), self.sequence.cached_tokens or 0) if self._sample == 0 else (0, 0)
            delta.finish_reason, delta.usage = reason, Usage(*prompt, generated, self._reasoning_tokens)
        return delta
