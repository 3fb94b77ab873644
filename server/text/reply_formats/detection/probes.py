"""Probe replies, and their renderings."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from octavo.server.text.chat import Message, Tool
from octavo.server.text.reply_formats.patterns import NAME, NUMBER, WORD, common_prefix, common_suffix
from octavo.server.text.reply_formats.reply_format import Block

THOUGHT = "?thought"
TEXT = "?text"
NAMES = ("probe_tool_a", "probe_tool_b")
KEYS = ("probe_key_a", "probe_key_b")  # in order, for the templates that sort them
STRINGS = ("?value_a", "?value_b")
ARGUMENTS = dict(zip(KEYS, STRINGS, strict=True))
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A key."} for key in KEYS},
    "required": [],
}
# Reasoning by default, on and off.
SWITCHES: list[dict[str, bool]] = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]

_QUESTION = "?question"
_IDS = ("probeid0a", "probeid0b")
_TOOLS = [Tool(name, "A tool.", SCHEMA).for_template() for name in NAMES]


class Probes:
    """Renders replies to one question, each from the end of the header that starts the assistant's turn."""

    def __init__(self, render: Callable[..., str], end_tokens: list[str]) -> None:
        self._render = render
        self._end_tokens = end_tokens
        prompts = [self._after_question([], switch) for switch in SWITCHES]
        # A template may write a turn otherwise once another has followed it.
        chats = [[reply(TEXT)], [reply(TEXT), {"role": "user", "content": "?"}], [reply(TEXT, THOUGHT)]]
        texts = [self._after_question(turns, switch) for turns in chats for switch in SWITCHES]
        starts = [text.partition(THOUGHT)[0].partition(TEXT)[0] for text in texts]
        self.header = common_prefix(*filter(None, prompts + starts))
        # A template may put a turn of its own before the header, and then only into a prompt.
        plain = starts[0].removeprefix(self.header)
        if plain.strip() and all(each.endswith(plain) and each != starts[0] for each in prompts):
            self.header = starts[0]
            prompts = []
        self.prompt_ends = [prompt.removeprefix(self.header) for prompt in prompts]
        self.text_leads = [  # what stands before the content of a reply that has no reasoning
            start.removeprefix(self.header)
            for start, text in zip(starts, texts, strict=True)
            if TEXT in text and THOUGHT not in text
        ]
        self.text_tail = texts[0].partition(TEXT)[2]

    def render(self, message: Message, switch: Mapping[str, bool] | None = None) -> str:
        """Renders a reply, with the results of its calls if the template insists on those."""
        results = [
            {"role": "tool", "content": "?", "tool_call_id": call["id"]}
            for call in message.get("tool_calls", ())
        ]
        text = self._after_question([message], switch or {})
        return (text or self._after_question([message, *results], switch or {})).removeprefix(self.header)

    def without_turn_end(self, tail: str, other_tail: str) -> str:
        """Cuts the end of a reply at its end token, or else at what another kind of reply ends with too."""
        if (end := self._find_end_token(other_tail)) is not None:  # whatever follows that is not the model's
            tail = tail.removesuffix(other_tail[end.end() :])
        if (end := self._find_end_token(tail)) is not None:
            return tail[: end.start()].rstrip()
        return tail.removesuffix(common_suffix(tail, other_tail)).rstrip()

    def has_end_token(self, text: str) -> bool:
        return self._find_end_token(text) is not None

    def _find_end_token(self, text: str) -> re.Match[str] | None:
        return re.search("|".join(map(re.escape, self._end_tokens)) or "(?!)", text)

    def _after_question(self, turns: list[Message], switch: Mapping[str, bool]) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *turns]
        prompt = self._render(messages, _TOOLS, add_generation_prompt=not turns, **switch)
        # A switch may add a command, such as /nothink, to the question.
        return re.sub(r"^ ?/\w+", "", prompt.rpartition(_QUESTION)[2])


def reply(content: str = "", reasoning: str = "") -> Message:
    return {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {})


def calling(*arguments: dict[str, Any], content: str = "", reasoning: str = "") -> Message:
    """Makes a reply with a call for each set of arguments."""
    calls = [
        {"id": _IDS[n], "type": "function", "function": {"name": NAMES[n], "arguments": each}}
        for n, each in enumerate(arguments)
    ]
    return reply(content, reasoning) | {"tool_calls": calls}


def with_holes(text: str) -> str:
    """Makes a pattern of rendered text."""
    text = re.sub("|".join(NAMES), NAME, re.sub("|".join(_IDS), WORD, text))
    return re.sub(r"(?<![\w.-])[012](?![\w.])", NUMBER, text)


def without_reasoning(lead: str, reasoning: Block | None) -> str:
    """Cuts the markers of an empty reasoning block off the start of a reply."""
    for marker in (reasoning.starts[0], reasoning.end) if reasoning else ():
        if lead.lstrip().startswith(marker.strip()):
            trailing_space = marker.removeprefix(marker.rstrip())
            lead = lead.lstrip().removeprefix(marker.strip()).removeprefix(trailing_space)
    return lead
