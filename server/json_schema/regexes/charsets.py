"""Sets of characters, as sorted ranges of code points. Surrogates are not characters, and are in no set."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import pairwise
from typing import TypeAlias

Charset: TypeAlias = tuple[tuple[int, int], ...]  # each range includes both ends

_LAST = 0x10FFFF
_LAST_CASED = 0x1E943
_SURROGATES = (0xD800, 0xDFFF)


def union(ranges: Iterable[tuple[int, int]]) -> Charset:
    """Makes a set of ranges that may overlap, and come in any order."""
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return tuple(merged)


def complement(charset: Iterable[tuple[int, int]]) -> Charset:
    edges = [(-1, -1), *union([*charset, _SURROGATES]), (_LAST + 1, _LAST + 1)]
    gaps = ((before[1] + 1, after[0] - 1) for before, after in pairwise(edges))
    return tuple((first, last) for first, last in gaps if first <= last)


def intersection(one: Charset, other: Charset) -> Charset:
    return complement(complement(one) + complement(other))


def without(charset: Charset, excluded: Charset) -> Charset:
    return complement(complement(charset) + excluded)


def contains(charset: Charset, code: int) -> bool:
    after = bisect_left(charset, (code + 1,))
    return after > 0 and code <= charset[after - 1][1]


def spans(*texts: str) -> Charset:
    """Makes a set of single characters and ranges, as in `spans("az", "_")`."""
    return union((ord(text[0]), ord(text[-1])) for text in texts)


def in_any_case(charset: Charset) -> Charset:
    cased, others = _other_cases()
    found = (
        others[at]
        for first, last in charset
        for at in range(bisect_left(cased, first), bisect_left(cased, last + 1))
    )
    return union([*charset, *((code, code) for code in found)])


@cache
def _other_cases() -> tuple[list[int], list[int]]:
    """Lists the characters that have another case, and those other cases."""
    swapped = ((code, chr(code).swapcase()) for code in range(_LAST_CASED + 1))
    pairs = [
        (code, ord(other))
        for code, other in swapped
        if len(other) == 1 and ord(other) != code and other.swapcase() == chr(code)
    ]
    return [code for code, _ in pairs], [other for _, other in pairs]


@lru_cache(256)
def with_property(name: str) -> Charset:
    """Finds the characters of a Unicode property, such as `L` or `Script=Han`. Raises ValueError."""
    import regex  # few schemas need it

    try:
        runs = regex.compile(rf"\p{{{name}}}+")
    except regex.error:
        raise ValueError("it names an unknown Unicode property") from None
    return without(union((run.start(), run.end() - 1) for run in runs.finditer(_all_code_points())), ())


@cache
def _all_code_points() -> str:
    planes = (range(start, start + 0x10000) for start in range(0, _LAST, 0x10000))
    return "".join("".join(map(chr, plane)) for plane in planes)


EVERY_CHARACTER = complement(())
