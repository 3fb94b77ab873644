"""One step's work as flat arrays, checked so that a back end can trust every index."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.model.plan.caches import PAGE_SIZE as PAGE_SIZE
from octavo.model.plan.caches import Cache, CacheKind, StateCache
from octavo.model.plan.images import ImageSpan as ImageSpan
from octavo.model.plan.images import SpanPart, rope_positions

RELEASED = -1  # in a page table, a page that the sliding window has left
NO_STATE = -1  # in a run, the source before a sequence's first token
EMPTY_PAGE_BYTES = 500  # what the records of a full page take, in a model that has no full layers


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def first_window_page(position: int, window: int) -> int:
    """Finds the first page that the query at a position reads through a sliding window."""
    return max(0, position + 1 - window) // PAGE_SIZE


@dataclass(frozen=True)
class Capacity:
    """The limits of a batch and of the caches. A back end sizes its buffers by them, once."""

    tokens: int  # in a batch
    outputs: int  # rows of logits in a batch
    sequences: int  # in a batch
    context: int  # tokens in a sequence
    pages: int  # slots of the full caches
    window_pages: int = 0  # slots of the window caches
    states: int = 0  # slots of the recurrent caches
    # The longest sliding window. If it is None, layers with a window keep full caches like any other.
    window: int | None = None
    # What the kinds may take together, where there are several. Each has slots enough to take it all.
    cache_bytes: int | None = None
    keeps_caches: bool = True  # if not, no step reads an earlier one's, so layers take turns with one cache

    def kind_of(self, cache: Cache) -> CacheKind:
        if isinstance(cache, StateCache):
            return "recurrent"
        return "window" if cache.window and self.window and cache.window <= self.window else "full"

    def slots(self, kind: CacheKind) -> int:
        return {"full": self.pages, "window": self.window_pages, "recurrent": self.states}[kind]

    def slot_bytes(self, caches: Iterable[Cache]) -> dict[CacheKind, int]:
        """Adds up what a slot takes in all the layers, for each kind that there is.

        There are always full pages, since their hashes are how the prefix cache knows a prefix.
        """
        sizes: dict[CacheKind, int] = {"full": 0}
        for cache in caches:
            kind = self.kind_of(cache)
            sizes[kind] = sizes.get(kind, 0) + cache.slot_bytes
        sizes["full"] = sizes["full"] or EMPTY_PAGE_BYTES
        return sizes

    def with_budget(self, budget: int, slot_bytes: Mapping[CacheKind, int]) -> "Capacity":
        """Gives each kind as many slots as fit in this many bytes."""
        slots = {kind: budget // size for kind, size in slot_bytes.items()}
        return replace(
            self,
            pages=slots["full"],
            window_pages=slots.get("window", 0),
            states=slots.get("recurrent", 0),
            cache_bytes=budget if len(slots) > 1 else None,
        )

    @property
    def most_window_pages(self) -> int:
        """The window pages that one sequence holds at most: a window before a page, and a step from it."""
        return pages_for(self.window - 1) + pages_for(PAGE_SIZE - 1 + self.tokens) if self.window else 0


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. Its earlier tokens are in the caches already."""

    tokens: Sequence[int]
    start: int  # the first token's position
    pages: Sequence[int]  # the sequence's page table, at least as far as the chunk's end
    outputs: int  # how many of the last tokens need logits
    second_text: int | None = None  # the position at which the second text of a pair starts
    window_pages: Sequence[int] = ()  # the page table of its window caches, which may start with RELEASED
    state: int = 0  # the slot that has its recurrent state before the chunk, unless it starts at position 0
    # Where its state is written, as (position, slot) in order. The last is at the chunk's end, and any slot
    # may be `state` itself. With none, the chunk updates `state` in place.
    saves: Sequence[tuple[int, int]] = ()
    images: Sequence[ImageSpan] = ()  # all of the sequence's, in order, since earlier ones shift positions


@dataclass(frozen=True)
class Batch:
    """The chunks of one step, end to end, with a row for each token."""

    spans: list[range]  # each chunk's rows
    # A run is rows of one chunk that take a recurrent state from one slot and leave it in another, or in the
    # same. A chunk's runs must be done in order, since each starts from the slot that the last one wrote.
    runs: NDArray[np.int32]  # [runs, 4]: the first row, how many rows, the source slot and the target slot
    tokens: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    ends: NDArray[np.int32]  # [rows]: the position after the last of the row's chunk
    segments: NDArray[np.int32]  # [rows]: 1 in the second text of a pair, else 0
    tables: NDArray[np.int32]  # [rows]: where the row's page table (vLLM's block table) starts in `pages`
    window_tables: NDArray[np.int32]  # [rows]: the same for the window caches, if there are any
    pages: NDArray[np.int32]  # the page tables, end to end
    output_rows: NDArray[np.int32]  # [outputs]
    first_runs: NDArray[np.int32]  # [chunks + 1]: where each chunk's runs start, if there are states
    _: KW_ONLY
    images: Sequence[SpanPart] = ()
    with_images: Sequence[tuple[range, Chunk]] = ()  # the chunks of sequences with images, and their rows

    @classmethod
    def build(cls, chunks: Iterable[Chunk], vocab_size: int, capacity: Capacity) -> "Batch":
        """Flattens the chunks. Raises ValueError if any token, position or page is out of range."""
        # Lists, because a decode step has so few numbers that each NumPy call would cost more than it saves.
        tokens: list[int] = []
        positions: list[int] = []
        ends: list[int] = []
        segments: list[int] = []
        tables: list[int] = []
        window_tables: list[int] = []
        pages: list[int] = []
        runs: list[tuple[int, int, int, int]] = []
        first_runs = [0]
        output_rows: list[int] = []
        spans = []
        with_images = []
        for chunk in chunks:
            count = len(chunk.tokens)
            end = chunk.start + count
            _require(0 <= chunk.start < end <= capacity.context, "a chunk is empty or outside the context")
            _require(len(chunk.pages) >= pages_for(end), "a page table is too short")
            _require(0 <= chunk.outputs <= count, "a chunk wants more logits than it has tokens")
            spans.append(range(len(tokens), len(tokens) + count))
            tokens += chunk.tokens
            positions += range(chunk.start, end)
            ends += [end] * count
            in_second = 0 if chunk.second_text is None else min(max(end - chunk.second_text, 0), count)
            segments += [0] * (count - in_second) + [1] * in_second
            tables += [len(pages)] * count
            pages += _within(chunk.pages[: pages_for(end)], capacity.pages)
            if capacity.window:
                window_tables += [len(pages)] * count
                pages += _window_table(chunk, capacity.window, capacity.window_pages)
            if capacity.states:
                runs += _runs(chunk, spans[-1].start, capacity.states)
                first_runs.append(len(runs))
            output_rows += range(len(tokens) - chunk.outputs, len(tokens))
            if chunk.images:
                with_images.append((spans[-1], chunk))
        _require(0 < len(spans) <= capacity.sequences, "no sequence, or too many")
        _require(len(tokens) <= capacity.tokens, "too many tokens")
        _require(len(output_rows) <= capacity.outputs, "too many rows of logits")
        _require(min(tokens) >= 0 and max(tokens) < vocab_size, "a token is outside the vocabulary")
        lists = (tokens, positions, ends, segments, tables, window_tables, pages, output_rows, first_runs)
        run_array = np.array(runs, np.int32).reshape(-1, 4)
        images = [part for rows, chunk in with_images for part in _image_parts(chunk, rows.start)]
        arrays = (np.array(values, np.int32) for values in lists)
        return cls(spans, run_array, *arrays, images=images, with_images=with_images)

    def table_starts(self, kind: CacheKind) -> NDArray[np.int32]:
        """Gives where each row's page table starts in `pages`, for caches of this kind."""
        return self.window_tables if kind == "window" else self.tables

    def rope_positions(self) -> NDArray[np.int32]:
        """Gives each row's position in time, by row and by column, for M-RoPE: [rows, 3]."""
        positions = self.positions[:, None].repeat(3, axis=1)
        for rows, chunk in self.with_images:
            end = chunk.start + len(rows)
            positions[rows.start : rows.stop] = rope_positions(chunk.images, chunk.start, end)
        return positions

    def last_keys(self) -> NDArray[np.int32]:
        """Gives the position of the last key that each row sees, where an image's rows see all of it."""
        last_keys = self.positions.copy()
        for part in self.images:
            _require(part.span.stop <= self.ends[part.rows.start], "a chunk ends inside a two-sided image")
            last_keys[part.rows] = part.span.stop - 1
        return last_keys

    def only_image(self) -> ImageSpan:
        """Gives the image in a tower's batch."""
        sizes = [(len(part.values), part.span.height * part.span.width) for part in self.images]
        _require(sizes == [(len(self.tokens),) * 2], "a tower takes one whole image")
        return self.images[0].span


def _image_parts(chunk: Chunk, first_row: int) -> list[SpanPart]:
    """Finds the parts of its sequence's images that lie in a chunk."""
    parts = []
    earlier_stop = 0
    for span in chunk.images:
        _require(earlier_stop <= span.start and min(span.height, span.width) > 0, "images are out of order")
        earlier_stop = span.stop
        first = max(span.start, chunk.start)
        stop = min(span.stop, chunk.start + len(chunk.tokens))
        if first < stop:
            if span.rows is None or len(span.rows) != span.height * span.width:
                raise ValueError("invalid batch: an image lacks its rows")
            rows = slice(first_row + first - chunk.start, first_row + stop - chunk.start)
            parts.append(SpanPart(span, rows, span.rows[first - span.start : stop - span.start]))
    return parts


def _window_table(chunk: Chunk, window: int, slots: int) -> list[int]:
    """Gives a chunk's table of window pages, in which a page that it reads stands in for those before.

    So a kernel may load whole blocks of keys and then mask them. A cached value is always finite.
    """
    first = first_window_page(chunk.start, window)
    end = pages_for(chunk.start + len(chunk.tokens))
    _require(len(chunk.window_pages) >= end, "a page table is too short")
    reached = _within(chunk.window_pages[first:end], slots)
    return [reached[0]] * first + list(reached)


def _runs(chunk: Chunk, first_row: int, slots: int) -> list[tuple[int, int, int, int]]:
    """Cuts a chunk into runs, each of which ends where its state is saved."""
    end = chunk.start + len(chunk.tokens)
    position = chunk.start
    source = _within([chunk.state], slots)[0] if position else NO_STATE
    runs = []
    for stop, target in chunk.saves or [(end, chunk.state)]:
        _require(position < stop and 0 <= target < slots, "a state is saved out of order or outside the pool")
        runs.append((first_row + position - chunk.start, stop - position, source, target))
        position = stop
        source = target
    _require(position == end, "a chunk's last state is not saved at its end")
    return runs


def _within(slots: Sequence[int], count: int) -> Sequence[int]:
    _require(min(slots) >= 0 and max(slots) < count, "a slot is outside the pool")
    return slots


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"invalid batch: {problem}")
