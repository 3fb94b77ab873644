"""Rearranges the turns that a strict template would refuse or drop.

Nothing is lost and nothing moves, and how a message is rewritten never depends on later turns. So the next
turn's prompt starts as this one's does, and finds it in the prefix cache.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from octavo.server.text.chat import Message
from octavo.server.text.templating.capabilities import Capabilities


def with_systems_fitted(messages: list[Message], can: Capabilities) -> list[Message]:
    """Joins the system messages at the start, unless the template takes several."""
    systems, turns = _systems_apart(messages)
    if len(systems) > 1 and not (can.system and can.several_systems):
        systems = [systems[0] | {"content": "\n\n".join(message["content"] for message in systems)}]
    return systems + turns


def _systems_apart(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    systems = list(takewhile(lambda message: message["role"] == "system", messages))
    return systems, messages[len(systems) :]


def with_turns_fitted(messages: list[Message], can: Capabilities) -> list[Message]:
    systems, turns = _systems_apart(with_systems_fitted(messages, can))
    fitted = _fitted(turns, can)
    if can.system and (can.system_before_any_turn or (fitted and fitted[-1]["role"] == "user")):
        return systems + fitted
    # A template that gives the system's text to the last user turn put it there in the last prompt too.
    users = [number for number, message in enumerate(fitted) if message["role"] == "user"]
    if can.system and users:
        return fitted[: users[-1]] + _fitted(systems + fitted[users[-1] :], can)
    return _fitted(systems + turns, can)


def _fitted(turns: list[Message], can: Capabilities) -> list[Message]:
    """Gives the user any system message that cannot stand among the turns, and joins turns that must be."""
    fitted: list[Message] = []
    follows_system = False
    for message in turns:
        is_system = message["role"] == "system" and not (can.system and can.late_system)
        if is_system:
            message = {"role": "user", "content": message["content"]}
        if not fitted and message["role"] == "assistant" and not can.assistant_first:
            fitted.append({"role": "user", "content": ""})
        # As a turn of its own, it would make the template rewrite every call since the user last spoke.
        is_in_loop = is_system and can.user_ends_loop and bool(fitted) and fitted[-1]["role"] == "tool"
        if is_in_loop or (fitted and _must_join(fitted[-1], message, can, follows_system)):
            message = _joined(fitted.pop(), message)
        fitted.append(message)
        follows_system = is_system
    return fitted


def _must_join(first: Message, second: Message, can: Capabilities, follows_system: bool) -> bool:
    match first["role"], second["role"]:
        case "user", "user":
            return follows_system or not can.repeated_roles
        case "assistant", "assistant":
            return not can.repeated_roles and "tool_calls" not in first
        case "tool", "user":
            return not can.user_after_result
    return False


def _joined(first: Message, second: Message) -> Message:
    keys = [key for key in ("content", "reasoning_content") if key in first or key in second]
    texts = {key: "\n\n".join(filter(None, [first.get(key), second.get(key)])) for key in keys}
    return second | first | texts


def with_calls_fitted(messages: list[Message], can: Capabilities) -> list[Message]:
    """Gives tool calls, their results and reasoning the shape that the template wants."""
    if can.calls and not can.parallel_calls:
        messages = list(_one_call_each(messages))
    if can.calls and not can.long_ids:
        messages = [_with_short_ids(message) for message in messages]
    if not can.text_beside_reasoning:
        messages = [
            _with_text_as_reasoning(each) if "reasoning_content" in each else each for each in messages
        ]
    if can.text_follows_results:  # only since the user last spoke, as earlier reasoning is dropped
        loop = len(list(takewhile(lambda message: message["role"] != "user", reversed(messages))))
        start = len(messages) - loop
        messages = [*messages[:start], *map(_with_text_as_reasoning, messages[start:])]
    return [can.shape.apply(message) for message in messages]


def with_arguments_as_objects(message: Message) -> Message:
    """Keeps what can be read of calls that were cut off, for a syntax that has only named arguments."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": _as_object(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _as_object(arguments: Any) -> dict[str, Any]:
    parsed = arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            parsed = from_json(arguments, allow_partial="trailing-strings")
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Gives each call a message of its own, with its result right after it."""
    waiting: list[Message] = []  # calls whose results may still come
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            waiting = []
        elif answered := [each for each in waiting if each["tool_calls"][0]["id"] == message["tool_call_id"]]:
            waiting.remove(answered[0])
            yield answered[0]
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
        waiting[0] = message | {"tool_calls": calls[:1]}
    yield from waiting


def _with_text_as_reasoning(message: Message) -> Message:
    if "tool_calls" in message and message["content"]:
        reasoning = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
        return message | {"content": "", "reasoning_content": reasoning}
    return message


def _with_short_ids(message: Message) -> Message:
    if "tool_calls" in message:
        calls = [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    if "tool_call_id" in message:
        return message | {"tool_call_id": _short_id(message["tool_call_id"])}
    return message


def _short_id(call_id: str) -> str:
    """Maps an id to nine letters or digits, as Mistral's templates demand. Equal ids stay equal."""
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
