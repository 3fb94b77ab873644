"""Writes tools, calls and results into plain messages, for a template that knows none of them.

The syntax is Hermes's, which more models have seen in training than any other.
"""

import json
from typing import Any

from octavo.server.text.reply_formats.tool_syntax import HERMES
from octavo.server.text.template import Message


def rewrite(messages: list[Message], tools: list[dict[str, Any]], has_system: bool) -> list[Message]:
    written: list[Message] = []
    names = {c["id"]: c["function"]["name"] for message in messages for c in message.get("tool_calls", ())}
    after_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            # In plain words, since a small model would copy any tags into its answer.
            name = names.get(message["tool_call_id"], "that you called")
            message = {"role": "user", "content": f"The function {name} returned:\n{content}"}
        elif "tool_calls" in message:
            calls = [_call(**call["function"]) for call in message["tool_calls"]]
            message = {"role": role, "content": "\n".join([content, *calls] if content else calls)}
        if after_result and message["role"] == "user":  # many templates insist that the roles take turns
            message = {"role": "user", "content": f"{written.pop()['content']}\n{message['content']}"}
        written.append(message)
        after_result = role == "tool"
    return _with_instructions(written, _instructions(tools), has_system) if tools else written


def _call(name: str, arguments: Any) -> str:
    return (
        HERMES.openings[0] + name + HERMES.middle + json.dumps(arguments, ensure_ascii=False) + HERMES.closing
    )


def _instructions(tools: list[dict[str, Any]]) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"These functions are available:\n<tools>\n{listed}\n</tools>\n"
        f"To call one, write:\n{HERMES.openings[0]}...{HERMES.middle}{{...}}{HERMES.closing}\n"
        "You will then be told its result. If no function helps, just answer."
    )


def _with_instructions(messages: list[Message], text: str, has_system: bool) -> list[Message]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if has_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
