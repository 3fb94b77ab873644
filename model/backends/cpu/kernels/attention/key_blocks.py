"""Blocks of keys: their size, and where in the cache a job finds them."""

from typing import NamedTuple

from octavo.model.backends.cpu.kernels.attention.kv_cache import HeadLayout, KVBlock
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value
from octavo.model.backends.cpu.llvm.ir import I8
from octavo.model.plan.batch import PAGE_SIZE
from octavo.model.plan.int8_attention import KEY_BLOCK

SCORES_STRIDE = KEY_BLOCK + 16  # from one query's scores for a block to the next's: an odd number of lines


class Context(NamedTuple):
    """One sequence's keys and values, for one KV head."""

    cache: Pointer
    page_table: Pointer
    kv_head: Value
    start: Value | None  # with a window, the first position of the first page that it reaches
    length: Value

    def keys_skipped(self, first_key: Value) -> Value:
        """Counts the keys of a block that lie in pages before the window. Their probs are all zero."""
        return first_key.like(0) if self.start is None else (self.start - first_key).max(0)

    def keys_at(self, k: Kernel, heads: HeadLayout, position: Value) -> KVBlock:
        """Finds the keys of a position's page. Past the end, where scores are masked, it takes the last."""
        page = self.page_table[position.min(self.length - 1) // PAGE_SIZE]
        return KVBlock.of_keys(k, heads, self.cache, page, self.kv_head)

    def upcoming_keys(
        self, k: Kernel, heads: HeadLayout, first_key: Value, key: Value, next_job: "Context"
    ) -> Pointer:
        """Finds the page with that key of the next block: this job's, or else the next job's first."""
        next_block = first_key + KEY_BLOCK
        own = self.keys_at(k, heads, next_block + key)
        next_jobs = next_job.keys_at(k, heads, key if next_job.start is None else next_job.start + key)
        return Pointer(own.start.address.where(next_block < self.length, next_jobs.start.address), I8)
