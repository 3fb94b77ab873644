"""Works out a model's reply format from its chat template, by comparing renderings of probe replies.

A probe's parts are texts that no template has, so whatever stands around them in the rendering is a marker.
`probes` renders them, `blocks` finds the markers of reasoning and content, and `calls` those of tool calls.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from octavo.server.text.reply_formats.detection import blocks, calls
from octavo.server.text.reply_formats.detection.probes import Probes
from octavo.server.text.reply_formats.known import HERMES, KNOWN_FORMATS
from octavo.server.text.reply_formats.reply_format import THINK, ReplyFormat, ToolSyntax


class Detected(NamedTuple):
    format: ReplyFormat  # with the usual markers in place of any that the template does not show
    has_tools: bool
    has_reasoning: bool


def detect(render: Callable[..., str], source: str, end_tokens: list[str]) -> Detected:
    """`render` takes messages, tools and variables. It gives an empty prompt if the template refuses them."""
    probes = Probes(render, end_tokens)
    reasoning = blocks.find_reasoning(probes) or blocks.reasoning_in_source(source)
    content = blocks.find_content(probes, reasoning)
    found = ReplyFormat(HERMES, reasoning or THINK, content)
    if (tools := calls.find_tool_syntax(probes, reasoning)) is None:
        return Detected(found, False, reasoning is not None)
    for known, _ in KNOWN_FORMATS.values():
        if _is_spelling_of(tools, known.tools):
            if known.content:
                return Detected(known, True, True)
            tools = known.tools
    return Detected(blocks.with_preamble(probes, replace(found, tools=tools)), True, reasoning is not None)


def syntax_by_signs(*texts: str) -> ToolSyntax | None:
    """Recognizes a known syntax in the first text that has a sign of one."""
    for text in texts:
        for known, signs in KNOWN_FORMATS.values():
            if any(sign in text for sign in signs):
                return known.tools
    return None


def _is_spelling_of(tools: ToolSyntax, known: ToolSyntax) -> bool:
    return (
        tools.openings[0].strip() in map(str.strip, known.openings)
        and tools.before_arguments[0] in known.before_arguments
        and tools.members == known.members
        and tools.closings[0] in known.closings
    )
