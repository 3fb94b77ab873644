"""Finds the markers around a reply's reasoning, and around its content if it has any."""

import re
from dataclasses import replace

from octavo.server.text.reply_formats.detection.probes import (
    ARGUMENTS,
    NAMES,
    STRINGS,
    SWITCHES,
    TEXT,
    THOUGHT,
    Probes,
    calling,
    reply,
    with_holes,
    without_reasoning,
)
from octavo.server.text.reply_formats.patterns import common_prefix, common_suffix, tags
from octavo.server.text.reply_formats.reply_format import THINK, Block, ReplyFormat

_THINKING_TAG = re.compile(r"([<\[])([\w:|]*think\w*)([>\]])", re.IGNORECASE)


def find_reasoning(probes: Probes) -> Block | None:
    """Looks before content, and then before a call, which is the only place where some templates keep it."""
    call_lead = probes.render(calling(ARGUMENTS)).partition(NAMES[0])[0]
    cases = [
        (reply(TEXT, THOUGHT), TEXT, probes.text_leads),
        (calling(ARGUMENTS, reasoning=THOUGHT), NAMES[0], [call_lead]),
    ]
    for message, answer, leads in cases:
        for switch in SWITCHES:
            start, _, rest = probes.render(message, switch).partition(THOUGHT)
            between, found, _ = rest.partition(answer)
            if found and between.strip() and between != call_lead:
                end = _reasoning_end(between, leads).lstrip()
                start = start if start.strip() else _start_in_prompt(probes, end)
                return Block((start.rstrip(),), end) if start.strip() and _is_marker(end) else None
    return None


def _reasoning_end(between: str, leads: list[str]) -> str:
    """What follows the reasoning is its end, and then one of the `leads` that an answer has without it."""
    ends = [
        between.removesuffix(lead) if lead.strip() else between for lead in leads if between.endswith(lead)
    ]
    if ends := [end for end in ends if end.strip()]:
        return min(ends, key=len)
    found = tags(between)
    return between.removesuffix(between[found[0].end() :].lstrip()) if found else between


def _start_in_prompt(probes: Probes, end: str) -> str:
    """Finds a start that is only in the generation prompt, or that is a part of every turn's header."""
    for prompt_end in probes.prompt_ends:
        if prompt_end.strip() and end.strip() not in prompt_end:
            return prompt_end
    found = tags(probes.header)
    return probes.header[found[-1].start() :] if found else probes.header


def reasoning_in_source(source: str) -> Block | None:
    """Finds a pair of tags such as `<think>` and `</think>`, in a template that renders no reasoning."""
    if THINK.starts[0] in source or THINK.end.strip() in source:
        return THINK
    for opening, word, closing in _THINKING_TAG.findall(source):
        if (end := f"{opening}/{word}{closing}") in source:
            return Block((opening + word + closing,), end)
    return None


def find_content(probes: Probes, reasoning: Block | None) -> Block | None:
    lead, found, tail = probes.render(reply(TEXT)).partition(TEXT)
    start = without_reasoning(lead, reasoning)
    if not found or not start.strip():
        return None
    call_tail = probes.render(calling(ARGUMENTS)).rpartition(STRINGS[1])[2]
    end = probes.without_turn_end(tail, call_tail)
    return Block((start,), end) if _is_marker(start) and (not end or tags(end)) else None


def _is_marker(text: str) -> bool:
    """Mere punctuation is not, since ordinary text has it too."""
    return bool(tags(text)) or any(map(str.isalpha, text))


def with_preamble(probes: Probes, found: ReplyFormat) -> ReplyFormat:
    """Adds the markers of content that calls follow."""
    if found.content is None:  # its calls may be a message of their own, after the content's has ended
        is_own_message = probes.text_tail.strip() and found.tools.openings[0].startswith(probes.text_tail)
        return replace(found, sign_off=probes.text_tail) if is_own_message else found
    opening = found.tools.openings[0]
    tools = found.tools
    if common_prefix(opening, found.content.starts[0]).strip():  # so the trigger may be the content's too
        tools = replace(tools, trigger="")
    lead, _, rest = probes.render(calling(ARGUMENTS, content=TEXT)).partition(TEXT)
    between, has_call, _ = rest.partition(NAMES[0])
    between = with_holes(between)
    # If the template writes empty content before a call, its markers are in the opening too.
    end = between.removesuffix(common_suffix(opening, between)) or common_prefix(between, found.content.end)
    if not has_call or not end.strip() or probes.has_end_token(end):
        return replace(found, tools=tools)
    openings = tuple(dict.fromkeys([*tools.openings, between.removeprefix(end)]))
    preamble = Block((without_reasoning(lead, found.reasoning),), end)
    return replace(found, tools=replace(tools, openings=openings), preamble=preamble)
