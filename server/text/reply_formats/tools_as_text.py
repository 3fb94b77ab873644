"""The fallback for a chat template that does not support tools: it writes them into plain messages.

Calls are in the Hermes syntax, which more models have seen in training than any other.
"""

import json
from typing import Any

from octavo.server.text.reply_formats.tool_syntax import HERMES
from octavo.server.text.template import Message


def tools_as_text(
    messages: list[Message], tools: list[dict[str, Any]], *, supports_system: bool
) -> list[Message]:
    """Rewrites tool calls and tool results as ordinary messages, and lists the tools in the first one."""
    tool_names = {
        call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls", ())
    }
    rewritten: list[Message] = []
    follows_result = False
    for message in messages:
        role = message["role"]
        content = message["content"]
        if role == "tool":
            # A result is in plain words, since a small model would copy any tags into its answer.
            name = tool_names.get(message["tool_call_id"], "that you called")
            message = {"role": "user", "content": f"The function {name} returned:\n{content}"}
        elif "tool_calls" in message:
            calls = [_format_call(**call["function"]) for call in message["tool_calls"]]
            message = {"role": role, "content": "\n".join([content, *calls] if content else calls)}
        if follows_result and message["role"] == "user":  # many templates insist that the roles alternate
            previous = rewritten.pop()
            message = {"role": "user", "content": f"{previous['content']}\n{message['content']}"}
        rewritten.append(message)
        follows_result = role == "tool"
    if not tools:
        return rewritten
    return _with_instructions(rewritten, _tool_instructions(tools), supports_system)


def _format_call(name: str, arguments: Any) -> str:
    arguments_json = json.dumps(arguments, ensure_ascii=False)
    return HERMES.openings[0] + name + HERMES.before_arguments + arguments_json + HERMES.closing


def _tool_instructions(tools: list[dict[str, Any]]) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"These functions are available:\n<tools>\n{listing}\n</tools>\n"
        f"To call one, write:\n{HERMES.openings[0]}...{HERMES.before_arguments}{{...}}{HERMES.closing}\n"
        "You will then be told its result. If no function helps, just answer."
    )


def _with_instructions(messages: list[Message], instructions: str, supports_system: bool) -> list[Message]:
    """Puts the instructions in the system message, or in the first message if there can be no system one."""
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    if supports_system:
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]
