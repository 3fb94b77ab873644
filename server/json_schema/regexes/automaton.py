"""Answers questions about regexes with no backtracking and within a budget, so it is safe in the server.

The regexes are those that `as_whole_text` gives. A thread is what is left to match, as a linked list, and a
state is the set of threads that a text leaves alive.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from octavo.server.json_schema.regexes import charsets
from octavo.server.json_schema.regexes.tree import Alternation, Characters, Regex, Repeat, Sequence


class _Thread(NamedTuple):
    regex: Regex
    done: int  # of a sequence's items, or of a repeat's rounds
    rest: "_Thread | None"


_State: TypeAlias = frozenset[_Thread | None]  # each thread is at a character, and None is at the end
Spend: TypeAlias = Callable[[int], None]  # is told of the work, and may raise


def matches(regex: Regex, text: str, spend: Spend) -> bool:
    state = _start(regex, spend)
    for character in text:
        if not (state := _advance(state, ord(character), spend)):
            break
    return None in state


def has_match(wanted: Iterable[Regex], unwanted: Iterable[Regex], spend: Spend) -> bool:
    """Says whether any text matches all the wanted regexes and none of the others."""
    starts = [_start(regex, spend) for regex in wanted]
    num_wanted = len(starts)
    first = (*starts, *(_start(regex, spend) for regex in unwanted))
    seen = {first}
    pending = [iter([first])]
    while pending:
        if (states := next(pending[-1], None)) is None:
            pending.pop()
        elif all((None in state) == (at < num_wanted) for at, state in enumerate(states)):
            return True
        else:
            pending.append(_successors(states, num_wanted, seen, spend))
    return False


def _successors(
    states: tuple[_State, ...], num_wanted: int, seen: set[tuple[_State, ...]], spend: Spend
) -> Iterator[tuple[_State, ...]]:
    """Yields the states that one more character can lead to, if they are new."""
    sets = {_charset(thread) for state in states for thread in state if thread}
    spend(sum(map(len, sets)) // 4)
    # All the characters from one of these to the next lead to the same states.
    edges = {edge for charset in sets for first, last in charset for edge in (first, last + 1)}
    for code in sorted({0, *edges}):
        if not charsets.contains(charsets.EVERY_CHARACTER, code):
            continue
        following = []
        for state in states:
            following.append(_advance(state, code, spend))
            if not following[-1] and len(following) <= num_wanted:
                break
        else:
            if (successor := tuple(following)) not in seen:
                seen.add(successor)
                yield successor


def _start(regex: Regex, spend: Spend) -> _State:
    return _settle([_Thread(regex, 0, None)], spend)


def _advance(state: _State, code: int, spend: Spend) -> _State:
    spend(len(state) // 4)
    return _settle([each.rest for each in state if each and charsets.contains(_charset(each), code)], spend)


def _charset(thread: _Thread) -> charsets.Charset:
    assert isinstance(thread.regex, Characters)
    return thread.regex.charset


def _settle(pending: list[_Thread | None], spend: Spend) -> _State:
    """Runs threads on until each needs a character or has ended."""
    seen: set[_Thread | None] = set()
    settled = []
    while pending:
        if (thread := pending.pop()) in seen:
            continue
        seen.add(thread)
        spend(1)
        if thread is None or isinstance(thread.regex, Characters):
            settled.append(thread)
            continue
        regex, done, rest = thread
        match regex:
            case Sequence(items) if done < len(items):
                pending.append(_Thread(items[done], 0, _Thread(regex, done + 1, rest)))
            case Sequence():
                pending.append(rest)
            case Alternation(options):
                pending += [_Thread(option, 0, rest) for option in options]
            case Repeat(item, least, most):
                if most is None or done < most:
                    rounds = min(done + 1, least) if most is None else done + 1
                    pending.append(_Thread(item, 0, _Thread(regex, rounds, rest)))
                if done >= least:
                    pending.append(rest)
    return frozenset(settled)
