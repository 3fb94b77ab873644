"""Rewrites a conversation from OpenAI's older function calling, whose calls have no ids, as tool calls."""

from typing import Any

from octavo.server.protocol.aliases.spellings import Spellings


def with_tool_calls(messages: list[Any], spellings: Spellings) -> list[Any]:
    """Turns each `function_call` into a tool call, and each "function" message into the last one's result.

    An id follows from the message's place, so the next turn's prompt starts as this one does.
    """
    rewritten = []
    call_id = "call_0"
    for number, message in enumerate(messages):
        match message:
            case {"role": "assistant", "function_call": dict(function)} if not message.get("tool_calls"):
                call_id = f"call_{number}"
                calls = [{"id": call_id, "function": function}]
                message = message | {"function_call": None, "tool_calls": calls}
                spellings[f"messages[{number}].tool_calls[0].function"] = f"messages[{number}].function_call"
            case {"role": "function"}:
                content = message.get("content") or ""
                message = message | {"role": "tool", "tool_call_id": call_id, "content": content}
        rewritten.append(message)
    return rewritten
