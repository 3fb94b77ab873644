"""Paged attention with a running softmax.

The cache is float16 [pages, KV heads, 2, PAGE_SIZE * head size]. Keys lie as [head size, slot], so that a
lane is one key, and values as [slot, head size], so that a lane is one element of the output.

Keys are taken in blocks that start at fixed positions. A key that a query may not see gets a share of exactly
zero, and adding zero changes no bit. So a query's result is the same whichever other queries share its job.
"""

import math
from dataclasses import dataclass

from octavo.model.backends.cpu.emit import F32, I16, I32, I64, Pointer, Value, Variable, vector
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.panels import round_up
from octavo.model.batch import PAGE_SIZE

KEY_BLOCK = 128
JOB_QUERIES = 48


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int

    @property
    def group(self) -> int:
        """Query heads that share a KV head."""
        return self.count // self.kv_count

    @property
    def job_rows(self) -> int:
        return max(1, JOB_QUERIES // self.group)

    def keys(self, cache: Pointer, page: Value, head: Value) -> Pointer:
        return cache + (page * self.kv_count + head) * (2 * PAGE_SIZE * self.size)

    def values(self, cache: Pointer, page: Value, head: Value) -> Pointer:
        return self.keys(cache, page, head) + PAGE_SIZE * self.size


def store_kv(k: Kernel, heads: Heads) -> None:
    """A job is one row."""
    cache, keys, values, positions, tables, pages = k.arguments(I16, F32, F32, I32, I32, I32)
    position = positions[k.job]
    page, slot = pages[tables[k.job] + position // PAGE_SIZE], position % PAGE_SIZE
    with k.loop(0, heads.kv_count) as head:
        for at, n in k.vectors(heads.size):
            key, value = (
                k.isa.to_half(k.load(x.row(k.job) + head * heads.size + at, n)) for x in (keys, values)
            )
            k.store(heads.values(cache, page, head) + slot * heads.size + at, value, n)
            column = heads.keys(cache, page, head) + at * PAGE_SIZE + slot
            for i in range(n):
                (column + i * PAGE_SIZE).store(key.lane(i))


def attend(
    k: Kernel, heads: Heads, scale: float, window: int | None, cap: float | None, causal: bool
) -> None:
    """A job is one KV head for a run of one sequence's rows. Its queries are [rows, group], flattened."""
    out, q, cache, positions, tables, pages, runs, run_count = k.arguments(F32, F32, I16, *[I32] * 4, I64)
    run, head = runs.row(k.job % run_count[0]), k.job // run_count[0]
    first_row, rows = run[0], run[1]
    start, count = positions[first_row], rows * heads.group
    length = start + rows if causal else positions[run[2]] + 1
    job = _Job(k, heads, cache, pages + tables[first_row], head, length)

    def column(query: Value) -> Value:
        return (head * heads.group + query % heads.group) * heads.size

    with k.loop(0, count) as query:
        job.begin(query, q.row(first_row + query // heads.group) + column(query), scale)

    widest = k.isa.accumulators // job.key_vectors
    sizes = sorted({widest, min(heads.group, widest), 1}, reverse=True)
    first_block = (start + 1 - window).max(0) // KEY_BLOCK * KEY_BLOCK if window else 0
    with k.loop(first_block, job.length, KEY_BLOCK) as block:
        keys = (job.length - block).min(KEY_BLOCK)
        for first, size in k.tiles(0, count, sizes):
            queries = [first + i for i in range(size)]
            job.score(queries, block, keys)
            with k.loop(0, size) as i:
                own = start + (first + i) // heads.group - block  # the query's own key, in this block
                job.soften(
                    first + i, i, keys, (own - window if window else None, own if causal else keys - 1), cap
                )
            job.mix(queries, block, keys)

    with k.loop(0, count) as query:
        job.end(query, out.row(first_row + query // heads.group) + column(query))


class _Job:
    """The state of each query as the blocks of keys go by."""

    def __init__(
        self, k: Kernel, heads: Heads, cache: Pointer, table: Pointer, head: Value, length: Value
    ) -> None:
        self.k, self.heads, self.length = k, heads, length
        self._cache, self._table, self._head = cache, table, head
        self.key_vectors = max(2, PAGE_SIZE // k.lanes)  # scored side by side
        self._width, most = round_up(heads.size, k.lanes), heads.job_rows * heads.group
        self._queries = k.scratch(F32, most * self._width)
        self._mixed = k.scratch(F32, most * self._width)  # the sum of share * value
        self._peaks = k.scratch(F32, most)  # the highest score; shares are relative to it
        self._totals = k.scratch(F32, most * k.lanes)  # the sum of shares, not yet folded
        # For one tile of queries and one block: scores and then shares, and how far the old sums shrink.
        self._shares = k.scratch(F32, k.isa.accumulators * KEY_BLOCK)
        self._decays = k.scratch(F32, k.isa.accumulators)

    def begin(self, query: Value, source: Pointer, scale: float) -> None:
        k = self.k
        for at, n in k.vectors(self.heads.size):
            (self._queries + query * self._width + at).store(k.load(source + at, n) * scale)
            (self._mixed + query * self._width + at).store(k.floats(0))
        (self._peaks + query).store(k.constant(F32, -3e38))  # finite, since it is subtracted from -inf
        (self._totals + query * k.lanes).store(k.floats(0))

    def score(self, queries: list[Value], block: Value, keys: Value) -> None:
        k, span = self.k, self.key_vectors * self.k.lanes
        sources = [self._queries + query * self._width for query in queries]
        with k.loop(0, keys, span) as key:
            pages = [self._keys(block + key + at) for at in range(0, span, PAGE_SIZE)]
            upcoming = [page + PAGE_SIZE * self.heads.size for page in pages]  # their values
            upcoming += [self._keys(block + key + span + at) for at in range(0, span, PAGE_SIZE)]
            columns = [page + at for page in pages for at in range(0, PAGE_SIZE, k.lanes)]
            sums = [[Variable(k.floats(0)) for _ in columns] for _ in queries]
            for first, count in k.spans(self.heads.size, 2):  # one cache line of each page
                for page in upcoming:
                    (page + first * PAGE_SIZE).prefetch()
                for d in (first + i for i in range(count)):
                    loaded = [k.isa.from_half((column + d * PAGE_SIZE).load(k.lanes)) for column in columns]
                    self._add_products(sums, [source + d for source in sources], loaded)
            for i, row in enumerate(sums):
                for v, total in enumerate(row):
                    (self._shares + key + (i * KEY_BLOCK + v * k.lanes)).store(total.get())

    def soften(
        self, query: Value, place: Value, keys: Value, visible: tuple[Value | None, Value], cap: float | None
    ) -> None:
        """Turns the scores of the query at this place in its tile into shares.

        `visible` is the last key that is too old for it, if any is, and the last key that it sees.
        """
        too_old, last = visible
        k, shares = self.k, self._shares + place * KEY_BLOCK
        lane_numbers = k.constant(vector(I32, k.lanes), list(range(k.lanes)))
        old_peak = (self._peaks + query).broadcast(k.lanes)
        peaks = Variable(old_peak)
        with k.loop(0, keys, k.lanes) as at:
            seen, scores = lane_numbers <= (last - at).to(I32).splat(k.lanes), (shares + at).load(k.lanes)
            if too_old is not None:
                seen &= lane_numbers > (too_old - at).to(I32).splat(k.lanes)
            scores = (k.tanh(scores * (1 / cap)) * cap if cap else scores).where(seen, -math.inf)
            (shares + at).store(scores)
            peaks.set(peaks.get().max(scores))
        peak = peaks.get().fold(Value.max)
        decay = k.exp(old_peak - peak)
        total = Variable((self._totals + query * k.lanes).load(k.lanes) * decay)
        with k.loop(0, keys, k.lanes) as at:
            share = k.exp((shares + at).load(k.lanes) - peak)
            (shares + at).store(share)
            total.set(total.get() + share)
        (self._totals + query * k.lanes).store(total.get())
        (self._peaks + query).store(peak.lane())
        (self._decays + place).store(decay.lane())

    def mix(self, queries: list[Value], block: Value, keys: Value) -> None:
        k, size = self.k, self.heads.size
        vectors = min(8, 1 << (k.isa.accumulators // len(queries)).bit_length() - 1)
        for first, width in k.spans(size, vectors * k.lanes):
            parts = [(first + at, min(k.lanes, width - at)) for at in range(0, width, k.lanes)]
            homes = [[self._mixed + query * self._width + at for at, _ in parts] for query in queries]
            sums = [
                [Variable(home.load(k.lanes) * (self._decays + i).broadcast(k.lanes)) for home in row]
                for i, row in enumerate(homes)
            ]
            with k.loop(0, keys, PAGE_SIZE) as key:
                page = self._keys(block + key) + PAGE_SIZE * size
                # Slots past the sequence's end hold another's old values, which may not be finite.
                with k.loop(0, (keys - key).min(PAGE_SIZE)) as slot:
                    loaded = [k.isa.from_half(k.load(page + slot * size + at, n)) for at, n in parts]
                    shares = self._shares + key + slot
                    self._add_products(sums, [shares + i * KEY_BLOCK for i in range(len(queries))], loaded)
            for row, totals in zip(homes, sums, strict=True):
                for home, total in zip(row, totals, strict=True):
                    home.store(total.get())

    def end(self, query: Value, target: Pointer) -> None:
        k = self.k
        total = (self._totals + query * k.lanes).load(k.lanes).sum()
        for at, n in k.vectors(self.heads.size):
            k.store(target + at, (self._mixed + query * self._width + at).load(k.lanes) / total, n)

    def _keys(self, position: Value) -> Pointer:
        """The page that holds a position. Past the end, where scores are masked, it is the last page."""
        page = self._table[position.min(self.length - 1) // PAGE_SIZE]
        return self.heads.keys(self._cache, page, self._head)

    def _add_products(self, sums: list[list[Variable]], scalars: list[Pointer], vectors: list[Value]) -> None:
        for row, scalar in zip(sums, scalars, strict=True):
            factor = scalar.broadcast(self.k.lanes)
            for total, value in zip(row, vectors, strict=True):
                total.set(self.k.multiply_add(factor, value, total.get()))
