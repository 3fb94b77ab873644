"""Generates one reply: samples its tokens, verifies its drafts, and turns the tokens into deltas.

Its state lives here and not in the sequence, so preemption cannot touch it.
"""

from collections import deque

from octavo.model.backends import Backend
from octavo.model.backends.sampling import Softmax
from octavo.model.tokenizer import Tokenizer
from octavo.model.weights.types import Floats
from octavo.server.decoding.drafts.ngram import NgramProposer
from octavo.server.decoding.sampling.logprobs import Logprobs, compute_logprobs
from octavo.server.decoding.sampling.sampler import Guesser, Sampler
from octavo.server.engine.logprob_aligner import LogprobAligner
from octavo.server.engine.request import Delta, FinishReason, Request, Usage, merge, merge_calls
from octavo.server.scheduling.sequence import Sequence
from octavo.server.text.detokenizer import Detokenizer, utf8_decoder
from octavo.server.text.reply_formats.grammar import CONTENT_WITHOUT_REASONING
from octavo.server.text.reply_formats.parser import ReplyParser
from octavo.server.text.stops import StopChecker


class Choice:
    """One of a request's replies. Each token is detokenized, parsed and, as content, checked for stops."""

    def __init__(
        self, request: Request, index: int, tokenizer: Tokenizer, backend: Backend, drafts: bool
    ) -> None:
        params = request.params
        context = backend.capacity.context
        self.request = request
        self.index = index
        self._tokenizer = tokenizer
        self._prompt = request.prompts[index // params.n]
        self._sample_index = index % params.n
        self._echo = request.echoes[index // params.n] if request.echoes else ""
        scored = request.echoes is not None and request.logprobs is not None
        self._prompt_scores: list[Logprobs | None] | None = [None] if scored else None
        self.sequence = Sequence(
            self._prompt, logits_start=0 if scored else None, salt=params.cache_salt, group=request
        )
        tiles = request.tiles
        self.sequence.set_spans((tile.span for tile in tiles), (tile.digest for tile in tiles))
        if request.chat:
            self.sequence.likely_prefix = _first_turn_length(self._prompt, tokenizer)
        wanted = context if params.max_tokens is None else len(self._prompt) + params.max_tokens
        self._max_length = min(wanted, context)

        self._end_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else tokenizer.end_tokens)}
        self._matcher = request.grammar.start(index) if request.grammar else None
        self._sampler = Sampler(
            params, self._sample_index, self._prompt, backend.softmax, self._end_tokens, self._matcher
        )
        self._pending_piece: bytes | None = (
            None  # the last token's text, until the grammar has seen the token
        )
        self._draft_logits: deque[tuple[int, Floats]] = deque()  # each draft, and the logits that follow it
        # A grammar has seen any first space, and may depend on it.
        is_new_text = (request.chat and not request.continues) or self._prompt == [tokenizer.bos]
        starts_text = is_new_text and not request.form.structured
        self._detokenizer = Detokenizer(
            tokenizer, starts_text=starts_text, visible_tokens=request.visible_tokens
        )
        self._parser = ReplyParser(request.form)
        self._stops = StopChecker(params.stop, request.stop_tokens)
        self._utf8 = utf8_decoder()
        self._aligner = LogprobAligner()
        self._proposer = NgramProposer(self._prompt, request.prediction) if drafts else None
        self._content_bytes = 0
        # The content so far, if it must be validated, and the last delta, which waits for the verdict.
        self._content = bytearray() if request.grammar and request.grammar.validates else None
        self._last_delta: Delta | None = None
        self._reasoning_tokens = 0
        self._closing_tokens: deque[int] = deque()  # what is left to write of the reasoning's end marker

    def advance(self, logits: Floats) -> Delta:
        """Samples from a step's logits for this sequence, [rows, vocabulary]. The delta may be empty."""
        if self._prompt_scores is not None:
            self._score_prompt(self._prompt_scores, logits)
            if self.sequence.num_uncomputed:
                return Delta(self.index)
            logits = logits[-1:]
        sequence = self.sequence
        if len(sequence.tokens) == self._max_length:  # no token was asked for
            return self._delta(b"", "length")

        self._draft_logits.clear()
        if sequence.drafts:
            self._draft_logits.extend(zip(sequence.drafts, logits[1:], strict=False))
            sequence.drafts = []
        self._sample_from(logits[0])
        return self.proceed()

    def proceed(self) -> Delta:
        """Emits the sampled token, and samples on for as long as the tokens match their drafts.

        If the grammar has yet to answer, the sequence is left blocked. Call this again when it has.
        """
        sequence = self.sequence
        deltas: list[Delta] = []
        while not (self._matcher and self._matcher.waiting):
            if self._last_delta is not None:
                deltas.append(self._last_delta)
                break
            if self._pending_piece is not None:
                delta = self._emit(self._pending_piece)
                if delta.finish_reason:
                    self._finish(delta)
                else:
                    deltas.append(delta)
            elif self._draft_logits and self._draft_logits[0][0] == sequence.tokens[-1]:
                self._sample_from(self._draft_logits.popleft()[1])
            else:
                self.reject_drafts()
                sequence.drafts = self._propose_drafts()[: self.room_for_drafts]
                break
        sequence.blocked = self._matcher is not None and self._matcher.waiting
        if len(deltas) > 1:
            return merge(deltas)[0]
        return deltas[0] if deltas else Delta(self.index)

    @property
    def room_for_drafts(self) -> int:
        """How many guesses the reply could still use. The token after them is never one."""
        return self._max_length - len(self.sequence.tokens) - 1

    def guesser(self, softmax: Softmax) -> Guesser:
        return self._sampler.guesser(softmax)

    def reject_drafts(self) -> None:
        """Gives up the drafts that are left, whose logits the next step overwrites."""
        self._draft_logits.clear()

    def close(self) -> None:
        if self._matcher:
            self._matcher.close()

    def _sample_from(self, logits: Floats) -> None:
        alternatives = self.request.logprobs
        token = self._sampler.sample(logits if alternatives is None else logits.copy(), self._forced_token())
        self.sequence.tokens.append(token)
        if self._proposer:
            self._proposer.record(token)
        is_end = token in self._end_tokens
        if self._matcher and not is_end:
            self._matcher.advance(token)
        self._pending_piece = b"" if is_end else self._detokenizer.push(token)
        if alternatives is not None:
            self._aligner.add(
                token, self._pending_piece, compute_logprobs(logits, token, alternatives), ends=is_end
            )

    def _forced_token(self) -> int | None:
        """Gives the next token of the reasoning's end marker, once the reasoning has spent its budget."""
        budget = self.request.reasoning_budget
        if budget is None or self._reasoning_tokens < budget.tokens:
            return None
        if not self._parser.reasoning:
            if self._matcher:  # which takes over where the reasoning ends
                self._closing_tokens.clear()
        elif not self._closing_tokens and self._parser.is_between_characters:
            self._closing_tokens.extend(budget.closing_after(self.sequence.tokens[len(self._prompt) :]))
        return self._closing_tokens.popleft() if self._closing_tokens else None

    def _emit(self, piece: bytes) -> Delta:
        self._pending_piece = None
        tokens = self.sequence.tokens
        if tokens[-1] in self._end_tokens or (self._matcher and self._matcher.complete):
            return self._delta(piece, "stop")
        return self._delta(piece, "length" if len(tokens) == self._max_length else None)

    def _finish(self, delta: Delta) -> None:
        self._last_delta = delta
        is_whole = delta.finish_reason == "stop" and not self._stops.found
        if is_whole and self._matcher and self._content is not None:
            self._matcher.validate(self._content.decode(errors="replace"))

    def _propose_drafts(self) -> list[int]:
        if self._proposer is None:
            return []
        return (self._matcher.allowed.forced if self._matcher else []) or self._proposer.propose()

    def _score_prompt(self, scores: list[Logprobs | None], logits: Floats) -> None:
        """Computes the prompt's log-probabilities, a step's rows at a time, so that no logits are kept."""
        for row, token in zip(logits, self._prompt[len(scores) : len(scores) + len(logits)], strict=False):
            scores.append(compute_logprobs(row, token, self.request.logprobs or 0))
        if self.sequence.num_uncomputed == 0:
            pieces = self._tokenizer.bytes_per_token(self._prompt, self._echo)
            for token, piece, scored in zip(self._prompt, pieces, scores, strict=True):
                self._aligner.add(token, piece, scored)
            self._aligner.start_reply(len(self._echo))
            self._prompt_scores = None

    def _delta(self, piece: bytes, reason: FinishReason | None) -> Delta:
        """Parses the last token's bytes into what the client gets."""
        was_reasoning = self._parser.reasoning
        parts = self._parser.push(piece, final=reason is not None)
        if was_reasoning or self._parser.reasoning:
            self._reasoning_tokens += 1
            if self._matcher and self._reasoning_tokens == 1 and reason is None:
                self._matcher.rule_out(CONTENT_WITHOUT_REASONING)
        generated = len(self.sequence.tokens) - len(self._prompt)
        content = parts.content
        # No more content follows a call, so what was held back can go out ahead of it.
        last_content = reason is not None or self._parser.calls > 0
        if generated > self.request.params.min_tokens:
            is_unspelt = not piece and not self._parser.reasoning and not self._parser.calls
            unspelt = self.sequence.tokens[-1] if is_unspelt else None
            content = self._stops.push(content, unspelt, final=last_content)
        if self._stops.found:
            reason = "stop"
            last_content = True
            parts.calls = []
        elif reason == "stop" and self._parser.calls:
            reason = "tool_calls"

        text = self._echo + self._utf8.decode(content, final=last_content)
        self._echo = ""
        delta = Delta(self.index, text, parts.reasoning, parts.calls and merge_calls(parts.calls))
        self._content_bytes += len(content)
        if self._content is not None:
            self._content += content
        if self.request.logprobs is not None and self.request.chat:
            start = self._parser.content_start
            delta.logprobs = self._aligner.take_within(start, start + self._content_bytes, final=last_content)
        elif self.request.logprobs is not None:
            delta.logprobs = self._aligner.take_all()
        if reason:
            delta.finish_reason = reason
            delta.stop_string = self._stops.match
            delta.usage = Usage(completion_tokens=generated, reasoning_tokens=self._reasoning_tokens)
            if self._sample_index == 0:
                delta.usage += Usage(len(self._prompt), self.sequence.cached_tokens or 0)
        return delta


def _first_turn_length(prompt: list[int], tokenizer: Tokenizer) -> int:
    """Counts the tokens of a chat's first turn. That is usually a system prompt, which other chats share."""
    return min((prompt.index(token) for token in tokenizer.end_tokens if token in prompt), default=0)
