"""Finds sequences whose first pages are the same, so that one job can read those pages for all of them."""

from collections import defaultdict
from typing import NamedTuple

from octavo.model.plan.batch import PAGE_SIZE, Batch
from octavo.model.plan.int8_attention import KEY_BLOCK

_BLOCK_PAGES = KEY_BLOCK // PAGE_SIZE


class Group(NamedTuple):
    """The rows of one job."""

    rows: list[int]
    shared_blocks: int  # of keys, which come before every row and lie in the same pages for all


def group_by_prefix(
    batch: Batch, pieces: list[range], chunks: dict[range, range], most_rows: int
) -> list[Group]:
    """Joins pieces of the rows into groups of up to `most_rows`. Any other piece is a group by itself.

    Only a piece that has all of a sequence's rows can join. `chunks` maps each such to its rows in the batch.
    """
    positions = batch.positions.tolist()
    groups = []
    # A sequence is listed with the page numbers of the whole blocks before its chunk, as bytes.
    by_first_block: dict[bytes, list[tuple[bytes, range]]] = defaultdict(list)
    block_bytes = _BLOCK_PAGES * batch.pages.itemsize
    for piece in pieces:
        blocks = positions[chunks[piece].start] // KEY_BLOCK if piece in chunks else 0
        if blocks and len(piece) < most_rows:
            start = batch.tables[chunks[piece].start]
            table = batch.pages[start : start + blocks * _BLOCK_PAGES].tobytes()
            by_first_block[table[:block_bytes]].append((table, piece))
        else:
            groups.append(Group(list(piece), 0))
    for sequences in by_first_block.values():
        sequences.sort(key=lambda each: each[0])  # so that those which share the most are neighbours
        for members in _packed(sequences, most_rows):
            rows = [row for _, piece in members for row in piece]
            shared = _common_length(members[0][0], members[-1][0]) // block_bytes if len(members) > 1 else 0
            groups.append(Group(rows, shared))
    return groups


def _packed(sequences: list[tuple[bytes, range]], most_rows: int) -> list[list[tuple[bytes, range]]]:
    packs: list[list[tuple[bytes, range]]] = []
    room = 0
    for table, piece in sequences:
        if len(piece) > room:
            packs.append([])
            room = most_rows
        packs[-1].append((table, piece))
        room -= len(piece)
    return packs


def _common_length(first: bytes, last: bytes) -> int:
    """Counts the bytes with which both start. Whatever sorts between them starts with those too."""
    length = min(len(first), len(last))
    difference = int.from_bytes(first[:length], "big") ^ int.from_bytes(last[:length], "big")
    return length - (difference.bit_length() + 7) // 8
