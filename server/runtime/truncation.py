"""Cuts an input of an embedding or a classifier to a number of tokens, as sentence-transformers does."""

from dataclasses import dataclass
from typing import Literal

from octavo.model.tokenizer import FramedText


@dataclass(frozen=True)
class Truncation:
    """How a request wants long inputs to be cut."""

    enabled: bool | None = None  # None leaves it to --truncate-inputs
    max_tokens: int | None = None  # in an input, with the tokens around its texts
    max_document_tokens: int | None = None  # in a document's own text
    side: Literal["left", "right"] = "right"  # the end of a text that is cut off


def longest_first(lengths: list[int], room: int) -> list[int]:
    """Shares the room between one or two texts, as `transformers` does with `truncation="longest_first"`.

    The shorter text gets up to half of it, and the longer one the rest. Of two equal texts, the second counts
    as the longer.
    """
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]


def cut(framed: FramedText, lengths: list[int], side: Literal["left", "right"]) -> FramedText:
    """Keeps so many tokens of each text, and all the tokens around them."""
    ids: list[int] = []
    spans = []
    second_start = framed.second_start
    copied = 0
    for span, length in zip(framed.spans, lengths, strict=True):
        kept = span[:length] if side == "right" else span[len(span) - length :]
        ids += framed.ids[copied : span.start]
        spans.append(range(len(ids), len(ids) + length))
        ids += framed.ids[kept.start : kept.stop]
        copied = span.stop
        if second_start is not None and len(spans) == 1:
            second_start -= len(span) - length
    return FramedText(ids + framed.ids[copied:], spans, second_start)
