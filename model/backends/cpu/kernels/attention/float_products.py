"""Attention's two matrix products in float32, over a cache in f32, f16 or q8."""

from functools import partial

from octavo.model.backends.cpu.alignment import CACHE_LINE, ceil_div
from octavo.model.backends.cpu.kernels.attention import softmax
from octavo.model.backends.cpu.kernels.attention.key_blocks import SCORES_STRIDE, Context
from octavo.model.backends.cpu.kernels.attention.kv_cache import HeadLayout
from octavo.model.backends.cpu.kernels.attention.tiles import Operands, Strip, StripMultiplier, StripRows
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32
from octavo.model.plan.batch import PAGE_SIZE
from octavo.model.plan.int8_attention import KEY_BLOCK


class FloatProducts:
    """The two matrix products for a block of keys: queries @ keys.T, and probs @ values.

    A decode waits on memory, so each product prefetches what the next one reads, even if that is the next
    job's.
    """

    def __init__(
        self,
        k: Kernel,
        heads: HeadLayout,
        num_queries: Value,
        max_queries: int,
        context: Context,
        next_context: Context,
    ) -> None:
        self._k = k
        self._heads = heads
        self._context = context
        self._next_context = next_context
        self._state_words = softmax.state_words(heads.head_size)
        self._queries = k.scratch(F32, max_queries * self._state_words)  # scaled, and as far apart as states
        self.states = k.scratch(F32, max_queries * self._state_words)  # of the current block
        self.scores = k.scratch(F32, max_queries * SCORES_STRIDE)  # the softmax turns them into probs
        max_strip_rows = max(KEY_BLOCK, heads.head_size)
        self._multiplier = StripMultiplier(k, num_queries, heads.queries_per_kv, max_strip_rows)

    def set_query(self, query: Value, source: Pointer, scale: float) -> None:
        for at, count in self._k.vectors(self._heads.head_size):
            scaled = self._k.load(source + at, count) * scale
            (self._queries + query * self._state_words + at).store(scaled)

    def compute_scores(self, first_key: Value, num_keys: Value) -> None:
        """Fills `scores`, [queries, keys]. Loops: strips of keys, tiles of queries, elements of the head."""
        k = self._k
        operands = Operands(self._queries, self._state_words, self.scores, SCORES_STRIDE)
        for branch in self._multiplier.branches():
            width = branch.max_vectors * k.lanes
            with k.loop(self._context.keys_skipped(first_key) & -width, num_keys, width) as key:
                rows = partial(self._key_rows, first_key + key, branch.max_vectors)
                strip = Strip(rows, k.index(0), k.index(self._heads.head_size), branch.max_vectors, key)
                branch.multiply(operands, strip)

    def softmax(self, query: Value, num_keys: Value, visible: tuple[Value, Value], cap: float | None) -> None:
        """Turns a query's scores into probs. `visible` has the first and the last key that it sees."""
        scores = self.scores + query * SCORES_STRIDE
        state = self.states + query * self._state_words
        softmax.block_softmax(self._k, state, scores, num_keys, *visible, cap)

    def weighted_values(self, first_key: Value, num_keys: Value) -> None:
        """Puts probs @ values in `states`. Loops: strips of the head's elements, tiles of queries, keys."""
        k = self._k
        operands = Operands(
            self.scores, SCORES_STRIDE, self.states + softmax.WEIGHTED_VALUES, self._state_words
        )
        for branch in self._multiplier.branches():
            for first_element, width in k.spans(self._heads.head_size, branch.max_vectors * k.lanes):
                rows = partial(self._value_rows, first_key, num_keys, first_element, width)
                skipped = self._context.keys_skipped(first_key)
                strip = Strip(rows, skipped, num_keys, ceil_div(width, k.lanes), first_element)
                branch.multiply(operands, strip)

    def _key_rows(self, first_key: Value, vectors: int) -> StripRows:
        """Yields each element of some keys, and prefetches their values."""
        k = self._k
        heads = self._heads
        page_starts = range(0, vectors * k.lanes, PAGE_SIZE)
        key_blocks = [self._context.keys_at(k, heads, first_key + at) for at in page_starts]
        value_blocks = [block.value_block() for block in key_blocks]
        bytes_per_row = ceil_div(heads.kv_block_bytes, heads.head_size)
        slots = range(0, PAGE_SIZE, k.lanes)
        for first, count in k.spans(heads.head_size, max(1, CACHE_LINE // bytes_per_row)):
            for block in value_blocks:
                (block.start + first * bytes_per_row).prefetch()
            for i in range(count):
                element = first + i
                yield element, [block.load_keys(element, slot) for block in key_blocks for slot in slots]

    def _value_rows(self, first_key: Value, num_keys: Value, first_element: Value, width: int) -> StripRows:
        """Yields some elements of each value, and prefetches the next block's keys."""
        k = self._k
        heads = self._heads
        element_bytes = heads.kv_block_bytes // (PAGE_SIZE * heads.head_size)  # leaving out any scales
        spans = [(at, min(k.lanes, width - at)) for at in range(0, width, k.lanes)]
        with k.loop(self._context.keys_skipped(first_key), num_keys, PAGE_SIZE) as key:
            block = self._context.keys_at(k, heads, first_key + key).value_block()
            upcoming = self._context.upcoming_keys(k, heads, first_key, key, self._next_context)
            upcoming += first_element * (PAGE_SIZE * element_bytes)
            # Slots past the sequence's end hold another's old values, which may not be finite.
            with k.loop(0, (num_keys - key).min(PAGE_SIZE)) as slot:
                for line in range(0, width * element_bytes, CACHE_LINE):
                    (upcoming + slot * (width * element_bytes) + line).prefetch()
                yield key + slot, [block.load_value(slot, first_element + at, count) for at, count in spans]
