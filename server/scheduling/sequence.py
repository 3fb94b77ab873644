"""A sequence is its tokens and a count of how many are computed. Prefill is no phase of its own."""

from array import array
from collections.abc import Hashable
from hashlib import sha256

from octavo.model.plan.batch import NO_STATE, PAGE_SIZE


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
        self._hashes = [sha256(salt.encode()).digest()]

    def copy(self) -> "Sequence":
        """Starts another sequence with the same tokens and salt, of which none is computed."""
        other = Sequence(self.tokens)
        other.prompt_length = self.prompt_length
        other.likely_prefix = self.likely_prefix
        other._hashes = self._hashes.copy()
        return other

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def boundary(self) -> int:
        """How many whole pages are computed."""
        return self.num_computed // PAGE_SIZE

    def page_hash(self, number: int) -> bytes:
        """Returns a full page's key in the prefix cache: a hash of its tokens and of all before them."""
        while (done := len(self._hashes) - 1) <= number:
            page = array("i", self.tokens[done * PAGE_SIZE : (done + 1) * PAGE_SIZE])
            assert len(page) == PAGE_SIZE
            self._hashes.append(sha256(self._hashes[-1] + page.tobytes()).digest())
        return self._hashes[number + 1]
