"""Shares one step's tokens among requests first, and then among each request's sequences.

This is where chunked prefill cuts prompts into chunks. Every list here is in order of arrival.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from octavo.server.scheduling.sequence import Sequence

K = TypeVar("K")

# A request decodes at most this many times the rows of the smallest. A step of 16 is efficient already.
_MOST_ROWS_FOR_EACH = 16


def by_request(sequences: Iterable[Sequence]) -> dict[Hashable, list[Sequence]]:
    groups: dict[Hashable, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.group, []).append(sequence)
    return groups


def decodes(ready: list[Sequence]) -> list[Sequence]:
    """Picks the sequences that get one token. Those of a request that has too many take turns."""
    if len(ready) <= _MOST_ROWS_FOR_EACH:
        return [sequence for sequence in ready if sequence.num_uncomputed == 1]
    groups = by_request(ready).values()
    most = _MOST_ROWS_FOR_EACH * min(map(len, groups))
    picked = []
    for group in groups:
        decoding = [sequence for sequence in group if sequence.num_uncomputed == 1]
        if len(decoding) > most:
            decoding.sort(key=lambda sequence: sequence.last_step)
        picked += decoding[:most]
    return picked


def prefill_chunks(
    prompts: list[Sequence], tokens: int, cap_at: Callable[[int], int], decoding: set[Hashable]
) -> dict[Sequence, int]:
    """Shares the tokens among the prompts.

    A request gets at most `cap_at(its depth)` if another is about to get a token: one that is `decoding`, or
    one whose prompt is within its own cap. A longer step would only keep that one waiting. Long prompts
    together get at most one cap for each such request.
    """
    groups = by_request(prompts)
    demands = {key: sum(sequence.num_ready for sequence in group) for key, group in groups.items()}
    caps = {key: cap_at(max(sequence.num_computed for sequence in group)) for key, group in groups.items()}
    short = {key for key in groups if demands[key] <= caps[key]}
    awaiting_token = decoding | short
    caps = {key: cap for key, cap in caps.items() if not awaiting_token <= {key}}
    caps |= _ration({key: cap for key, cap in caps.items() if key not in short}, demands, len(awaiting_token))
    shares: dict[Sequence, int] = {}
    for key, share in _divide(demands, tokens, caps).items():
        shares |= _divide({sequence: sequence.num_ready for sequence in groups[key]}, share, {})
    return shares


def _ration(caps: dict[Hashable, int], demands: Mapping[Hashable, int], count: int) -> dict[Hashable, int]:
    """Lowers long prompts' caps so that together they cost as much as `count` of them.

    Only the oldest and the shortest get any, since many slivers would cost more and finish none sooner.
    """
    if len(caps) <= count:
        return caps
    oldest, *others = caps
    served = [oldest, *sorted(others, key=demands.__getitem__)][: max(2, count)]
    return dict.fromkeys(caps, 0) | {key: caps[key] * count // len(served) for key in served}


def encoder_inputs(
    running: list[Sequence], tokens: int, last_steps: Mapping[Hashable, int]
) -> list[Sequence]:
    """Picks an encoder's inputs: each request's oldest in turn, and then the shortest, while they fit."""
    groups = by_request(running)
    firsts = [groups[key][0] for key in sorted(groups, key=lambda key: last_steps.get(key, -1))]
    others = sorted(
        (each for group in groups.values() for each in group[1:]), key=lambda each: each.num_uncomputed
    )
    picked = []
    for sequence in (*firsts, *others):
        if sequence.num_uncomputed <= tokens:
            tokens -= sequence.num_uncomputed
            picked.append(sequence)
    return picked


def _divide(demands: dict[K, int], tokens: int, caps: Mapping[K, int]) -> dict[K, int]:
    """Divides tokens among demands.

    The oldest is sure of half, so that none starves. The rest goes to the smallest, so that they pass it.
    """
    most = {key: min(demand, caps.get(key, demand)) for key, demand in demands.items()}
    oldest = next(iter(demands))
    shares = {oldest: min(most[oldest], (tokens + 1) // 2)}
    tokens -= shares[oldest]
    for key in sorted(demands, key=demands.__getitem__):
        if extra := min(tokens, most[key] - shares.get(key, 0)):
            shares[key] = shares.get(key, 0) + extra
            tokens -= extra
    return shares
