"""One step's work as flat arrays, checked so that a back end can trust every index."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 16  # tokens in a KV page, which vLLM calls a block


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Capacity:
    """The limits of a batch and of the KV pool. A back end sizes its buffers by them, once."""

    tokens: int  # in a batch
    outputs: int  # rows of logits in a batch
    sequences: int  # in a batch
    context: int  # tokens in a sequence
    pages: int  # in the KV pool


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. Its earlier tokens are in the KV pages already."""

    tokens: Sequence[int]
    start: int  # the first token's position
    pages: Sequence[int]  # the sequence's page table, at least as far as the chunk's end
    outputs: int  # how many of the last tokens need logits
    second_text: int | None = None  # the position at which the second text of a pair starts


@dataclass(frozen=True)
class Batch:
    """The chunks of one step, end to end, with a row for each token."""

    spans: list[range]  # each chunk's rows
    tokens: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    ends: NDArray[np.int32]  # [rows]: the position after the last of the row's chunk
    segments: NDArray[np.int32]  # [rows]: 1 in the second text of a pair, else 0
    tables: NDArray[np.int32]  # [rows]: where the row's page table (vLLM's block table) starts in `pages`
    pages: NDArray[np.int32]  # the page tables, end to end
    output_rows: NDArray[np.int32]  # [outputs]

    @classmethod
    def build(cls, chunks: Iterable[Chunk], vocab_size: int, capacity: Capacity) -> "Batch":
        """Flattens the chunks. Raises ValueError if any token, position or page is out of range."""
        # Lists, because a decode step has so few numbers that each NumPy call would cost more than it saves.
        tokens: list[int] = []
        positions: list[int] = []
        ends: list[int] = []
        segments: list[int] = []
        tables: list[int] = []
        pages: list[int] = []
        output_rows: list[int] = []
        spans = []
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
            pages += chunk.pages[: pages_for(end)]
            output_rows += range(len(tokens) - chunk.outputs, len(tokens))
        _require(0 < len(spans) <= capacity.sequences, "no sequence, or too many")
        _require(len(tokens) <= capacity.tokens, "too many tokens")
        _require(len(output_rows) <= capacity.outputs, "too many rows of logits")
        _require(min(tokens) >= 0 and max(tokens) < vocab_size, "a token is outside the vocabulary")
        _require(min(pages) >= 0 and max(pages) < capacity.pages, "a page is outside the pool")
        lists = (tokens, positions, ends, segments, tables, pages, output_rows)
        return cls(spans, *(np.array(values, np.int32) for values in lists))


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"invalid batch: {problem}")
