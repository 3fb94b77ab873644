"""Writes into plain messages what a chat template cannot render: tools, calls or their results."""

import json
from typing import Any

from octavo.server.text.chat import Message
from octavo.server.text.reply_formats.reply_format import ToolSyntax


def with_calls_as_text(messages: list[Message], syntax: ToolSyntax) -> list[Message]:
    rewritten = []
    for message in messages:
        if calls := message.get("tool_calls"):
            text = syntax.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = f"{message['content']}\n{text}" if message["content"] else text
        rewritten.append(message)
    return rewritten


def with_results_as_text(messages: list[Message], *, only_strays: bool = False) -> list[Message]:
    """Gives each run of results to the user, in plain words, since a small model would copy any tags.

    A stray run follows no calls, as when a client has trimmed its history.
    """
    tool_names: dict[str, str] = {}
    rewritten: list[Message] = []
    follows_result = follows_calls = False
    for message in messages:
        tool_names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] != "tool":
            follows_calls = "tool_calls" in message
        is_result = message["role"] == "tool" and not (only_strays and follows_calls)
        if is_result:
            name = tool_names.get(message["tool_call_id"], "that you called")
            message = {"role": "user", "content": f"The function {name} returned:\n{message['content']}"}
        if follows_result and message["role"] == "user":
            message = {"role": "user", "content": f"{rewritten.pop()['content']}\n{message['content']}"}
        rewritten.append(message)
        follows_result = is_result
    return rewritten


def with_tools_as_text(
    messages: list[Message], tools: list[dict[str, Any]], syntax: ToolSyntax
) -> list[Message]:
    """Lists the tools in the system message, and shows how to call one."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = syntax.write([("...", {"...": "..."})]).replace('{"...": "..."}', "{...}")
    instructions = (
        f"These functions are available:\n<tools>\n{listing}\n</tools>\n"
        f"To call one, write:\n{example}\n"
        "You will then be told its result. If no function helps, just answer."
    )
    if messages and messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]
