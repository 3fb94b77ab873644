"""A sequence is its tokens and a count of how many are computed. Prefill is no phase of its own."""

from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterable
from hashlib import sha256

from octavo.model.plan.batch import NO_STATE, PAGE_SIZE
from octavo.model.plan.images import ImageSpan
from octavo.model.weights.types import Floats


class Sequence:
    def __init__(
        self, prompt: list[int], *, logits_start: int | None = None, salt: str = "", group: Hashable = None
    ) -> None:
        """Starts a sequence. Those of one request have one `group`, and only equal salts share pages."""
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.likely_prefix = 0  # how many of its first tokens other prompts may well start with
        self.group = self if group is None else group
        self.num_computed = 0  # tokens that its caches hold; preemption sets it back
        # The first position whose logits are still wanted: the last, unless the prompt is being scored.
        self.logits_start = len(prompt) - 1 if logits_start is None else logits_start
        self.drafts: list[int] = []  # speculative decoding's guesses at the tokens that follow
        self.second_text: int | None = None  # where that starts, if the prompt is a pair of texts
        self.pages: list[int] = []  # the page table, which vLLM calls a block table
        self.window_pages: list[int] = []  # the page table of the window caches
        self.state = NO_STATE  # the slot of its recurrent state after `num_computed` tokens
        self.saves: list[tuple[int, int]] = []  # the (position, slot) of each state that this step writes
        self.snapshot = 0  # the latest boundary at which its state was published
        self.resume_points: set[int] = set()  # the boundaries at which its windows and states are kept
        self.blocked = False  # its grammar has yet to say what may come next, so it takes no step
        self.arrival = 0  # its place in the order in which the scheduler got its sequences
        self.last_step = -1  # the number of the latest step that it took
        self.cached_tokens: int | None = None  # how many it found in the prefix cache before it first ran
        self.spans: tuple[ImageSpan, ...] = ()  # of its images' tiles. Only those that come next have rows.
        self._span_digests: list[bytes] = []
        self._hashes = [sha256(salt.encode()).digest()]

    def copy(self) -> "Sequence":
        """Starts another sequence with the same tokens and salt, of which none is computed."""
        other = Sequence(self.tokens)
        other.prompt_length = self.prompt_length
        other.likely_prefix = self.likely_prefix
        other._hashes = self._hashes.copy()
        return other

    def set_spans(self, spans: Iterable[ImageSpan], digests: Iterable[bytes]) -> None:
        """Says where a new sequence's images are. Only spans with equal digests share pages."""
        self.spans = tuple(spans)
        self._span_digests = list(digests)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_ready(self) -> int:
        """How many tokens could be computed now. They end where a span has yet to get its rows."""
        if (number := self.first_span_without_rows()) is None:
            return self.num_uncomputed
        return max(0, self.spans[number].start - self.num_computed)

    def first_span_without_rows(self) -> int | None:
        return next((n for n in self._spans_from(self.num_computed) if self.spans[n].rows is None), None)

    def span_at(self, position: int) -> ImageSpan | None:
        later = self._spans_from(position)
        return self.spans[later.start] if later and self.spans[later.start].start <= position else None

    def give_rows(self, rows: Floats) -> None:
        """Gives the first span that lacks its rows these."""
        given = self.first_span_without_rows()
        self.spans = tuple(
            each._replace(rows=rows) if n == given else each for n, each in enumerate(self.spans)
        )

    def drop_rows(self, before: int) -> None:
        """Lets go of the rows of the spans that end by this position."""
        self.spans = tuple(
            each._replace(rows=None) if each.rows is not None and each.stop <= before else each
            for each in self.spans
        )

    @property
    def boundary(self) -> int:
        """How many whole pages are computed."""
        return self.num_computed // PAGE_SIZE

    def page_hash(self, number: int) -> bytes:
        """Returns a full page's key in the prefix cache: a hash of its tokens and images, and all before."""
        while (done := len(self._hashes) - 1) <= number:
            page = array("i", self.tokens[done * PAGE_SIZE : (done + 1) * PAGE_SIZE])
            assert len(page) == PAGE_SIZE
            images = self._images_on_page(done) if self.spans else b""
            self._hashes.append(sha256(self._hashes[-1] + page.tobytes() + images).digest())
        return self._hashes[number + 1]

    def _images_on_page(self, number: int) -> bytes:
        """Returns the start and the digest of each span that reaches into a page."""
        return b"".join(
            self.spans[n].start.to_bytes(4) + self._span_digests[n]
            for n in self._spans_from(number * PAGE_SIZE)[:PAGE_SIZE]
            if self.spans[n].start < (number + 1) * PAGE_SIZE
        )

    def _spans_from(self, position: int) -> range:
        """Numbers the spans that have a token at this position or after it."""
        return range(bisect_right(self.spans, position, key=lambda span: span.stop), len(self.spans))
