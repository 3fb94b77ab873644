"""Finds a template's tool syntax. It counts only if the parser then reads the template's own calls back."""

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from octavo.server.json_schema.reading import read_arguments
from octavo.server.text.reply_formats.call_parser import CallParser
from octavo.server.text.reply_formats.detection.probes import (
    ARGUMENTS,
    KEYS,
    NAMES,
    SCHEMA,
    STRINGS,
    Probes,
    calling,
    with_holes,
    without_reasoning,
)
from octavo.server.text.reply_formats.literals import PYTHON, Notation
from octavo.server.text.reply_formats.parameters import argument_types
from octavo.server.text.reply_formats.patterns import (
    KEY,
    SPACE,
    WORD,
    before_holes,
    common_prefix,
    common_suffix,
    fill,
    tags,
)
from octavo.server.text.reply_formats.reply_form import ReplyForm
from octavo.server.text.reply_formats.reply_format import Block, Member, MemberSyntax, ReplyFormat, ToolSyntax

_NUMBERS = (70101, 70202)
_OF_EVERY_TYPE = {KEYS[0]: "7", "b": -7.5, "c": True, "d": ["x", 1], "e": {"f": "two words"}}


class _Call(NamedTuple):
    """One call in a rendering."""

    start: int  # of its name
    before_arguments: str
    end: int  # of its JSON object, or of its last member


def find_tool_syntax(probes: Probes, reasoning: Block | None) -> ToolSyntax | None:
    text = probes.render(calling(ARGUMENTS, ARGUMENTS))
    if NAMES[1] not in text:
        text = probes.render(calling(ARGUMENTS))
    members = None if _json_call(text, NAMES[0], 0) else _member_syntax(probes)
    calls: list[_Call] = []
    for name in NAMES:
        start = calls[-1].end if calls else 0
        if call := _member_call(text, name, start, members) if members else _json_call(text, name, start):
            calls.append(call)
    if not calls:
        return None

    opening = with_holes(without_reasoning(text[: calls[0].start], reasoning))
    closing = with_holes(probes.without_turn_end(text[calls[-1].end :], probes.text_tail))
    between = with_holes(text[calls[0].end : calls[-1].start])
    has_several = len(calls) > 1 and not probes.has_end_token(between)
    call_end = common_prefix(between, closing).rstrip() if has_several else closing
    next_start = between.removeprefix(call_end)
    if members:
        members = _with_quotes_as_notation(replace(members, closing=call_end))
        closing = closing.removeprefix(call_end)
        call_end = ""
    syntax = ToolSyntax(
        openings=(opening,),
        before_arguments=(with_holes(calls[0].before_arguments),),
        separators=(call_end + next_start, call_end + SPACE + next_start.lstrip()) if has_several else (),
        closings=(closing,),
        members=members,
        trigger=_trigger(opening, probes.text_tail),
    )
    return syntax if not probes.has_end_token(opening) and _reads_back(probes, syntax) else None


def _json_call(text: str, name: str, start: int) -> _Call | None:
    if (start := text.find(name, start)) < 0:
        return None
    for brace in re.compile("{").finditer(text, start):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        except RecursionError:
            return None
        if value == ARGUMENTS:
            return _Call(start, text[start + len(name) : brace.start()], end)
    return None


def _member_call(text: str, name: str, start: int, syntax: MemberSyntax) -> _Call | None:
    start = text.find(name, start)
    first, last = (text.find(value, start) for value in STRINGS)
    if min(start, first, last) < 0:
        return None
    before, after = syntax.bare_string or syntax.member
    header = text[start + len(name) : first].removesuffix(fill(before, KEYS[0]))
    return _Call(start, header, last + len(STRINGS[1]) + len(fill(after, KEYS[1])))


def _member_syntax(probes: Probes) -> MemberSyntax | None:
    """Finds how arguments are written one by one, short of their closing. It takes any string for bare."""
    strings = _markers(probes, STRINGS)
    numbers = _markers(probes, _NUMBERS)
    if strings is None or numbers is None:
        return None
    string, separator = strings
    member, _ = numbers
    # A word that differs for a list names the value's type.
    if lists := _markers(probes, ([_NUMBERS[0]], [_NUMBERS[1]])):
        words = [re.split(r"(\w+)", each.before) for each in (member, lists[0])]
        if len(words[0]) == len(words[1]):
            before = "".join(word if word == other else WORD for word, other in zip(*words, strict=True))
            member = Member(before, member.after)
    return MemberSyntax(member, separator, "", bare_string=string)


def _markers(probes: Probes, values: tuple[Any, Any]) -> tuple[Member, str] | None:
    """Finds the markers around values like these two, and the separator between two members."""
    text = probes.render(calling(dict(zip(KEYS, values, strict=True)))).partition(NAMES[0])[2]
    head, _, text = re.sub("|".join(KEYS), KEY, text).partition(str(values[0]))
    between, found, tail = text.partition(str(values[1]))
    after = common_prefix(between, tail)
    before = common_suffix(head, between.removeprefix(after))
    if not found or before.count(KEY) != 1:
        return None
    return Member(before, after), between.removeprefix(after).removesuffix(before)


def _with_quotes_as_notation(syntax: MemberSyntax) -> MemberSyntax:
    """Notes if a string's markers are only the other values' with quotes added, as in a Python call."""
    string, other = syntax.bare_string or syntax.member, syntax.member
    quotes = (string.before.removeprefix(other.before), string.after.removesuffix(other.after))
    if not all(quotes) or string != (other.before + quotes[0], quotes[1] + other.after):
        return syntax
    notation = PYTHON if quotes in (("'", "'"), ('"', '"')) else Notation(quotes)
    return replace(syntax, bare_string=None, notation=notation)


def _trigger(opening: str, text_tail: str) -> str:
    """Finds the shortest start of an opening that ordinary text does not have. There may be none."""
    opening = before_holes(opening.lstrip())
    if opening.lstrip("[ \n").startswith("{"):
        return ""
    starts = [opening[: tag.end()] for tag in tags(opening)]
    starts += [opening] if re.search(r"\w{4}", opening) else []
    return next((start for start in starts if start not in text_tail), "")


def _reads_back(probes: Probes, syntax: ToolSyntax) -> bool:
    members = syntax.members
    if members and not (
        members.closing and (members.bare_string is None or members.bare_string.after.strip())
    ):
        return False
    sent = [_OF_EVERY_TYPE, ARGUMENTS] if syntax.separators else [_OF_EVERY_TYPE]
    types = argument_types(read_arguments(SCHEMA, strict=False).value)
    parser = CallParser(ReplyForm(ReplyFormat(syntax), tools=dict.fromkeys(NAMES, types)))
    deltas = parser.push(probes.render(calling(*sent)))
    texts = ["".join(delta.arguments for delta in deltas if delta.index == n) for n in range(parser.calls)]
    try:
        return [json.loads(text) for text in texts] == sent
    except (ValueError, RecursionError):
        return False
