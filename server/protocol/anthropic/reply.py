"""The reply of /v1/messages: one message of content blocks, or the events that build it."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pydantic_core

from octavo.server.engine.request import Delta, Usage
from octavo.server.errors import RequestError
from octavo.server.protocol.anthropic.errors import error_object
from octavo.server.protocol.anthropic.signatures import signature_for
from octavo.server.protocol.json_limits import from_json
from octavo.server.protocol.replies import Json, sse_event
from octavo.server.text.reply_formats.call_parser import ToolCallDelta

PING_DATA = '{"type":"ping"}'
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageEncoder:
    """A `ReplyEncoder` for one message."""

    def __init__(self, model_name: str, prompt_tokens: int, *, omits_thinking: bool) -> None:
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }
        self._prompt_tokens = prompt_tokens
        self._omits_thinking = omits_thinking
        # These follow a stream's last block.
        self._index = -1
        self._open_type: str | None = None
        self._omitted: list[str] = []

    def full_reply(self, choices: list[Delta]) -> Json:
        (delta,) = choices
        content = []
        if delta.reasoning and self._omits_thinking:
            content.append(_thinking_block("", signature_for(delta.reasoning)))
        elif delta.reasoning:
            content.append(_thinking_block(delta.reasoning, signature_for()))
        if delta.text:
            content.append({"type": "text", "text": delta.text})
        for call in delta.calls:
            may_be_cut = delta.finish_reason == "length" and call is delta.calls[-1]
            content.append(_tool_use_block(call, _parse_input(call.arguments, may_be_cut=may_be_cut)))
        return {**self._head, "content": content, **_ending(delta), "usage": _usage(delta.usage or Usage())}

    def start_events(self) -> Iterator[bytes]:
        # How much of the prompt is cached is not known until it is scheduled, and a long prompt must not keep
        # the client without an event. So all of it counts as input here, and `message_delta` divides it.
        usage = {
            "input_tokens": self._prompt_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": None,
            "output_tokens": 0,
        }
        message: Json = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        yield _event("message_start", message=message)

    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        if delta.reasoning:
            if self._open_type != "thinking":
                yield from self._start_block(_thinking_block("", ""))
            if self._omits_thinking:
                self._omitted.append(delta.reasoning)
            else:
                yield self._block_delta("thinking_delta", thinking=delta.reasoning)
        if delta.text:
            if self._open_type != "text":
                yield from self._start_block({"type": "text", "text": ""})
            yield self._block_delta("text_delta", text=delta.text)
        for call in delta.calls:
            if call.id is not None:
                yield from self._start_block(_tool_use_block(call, {}))
            if call.arguments:
                yield self._block_delta("input_json_delta", partial_json=call.arguments)
        if delta.finish_reason:
            yield from self._stop_block()
            yield _event("message_delta", delta=_ending(delta), usage=_usage(delta.usage or Usage()))

    def end_events(self) -> Iterator[bytes]:
        yield _event("message_stop")

    def error_events(self, error: RequestError) -> Iterator[bytes]:
        yield sse_event(error_object(error), "error")

    def _start_block(self, block: Json) -> Iterator[bytes]:
        yield from self._stop_block()
        self._index += 1
        self._open_type = block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _block_delta(self, kind: str, **fields: str) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})

    def _stop_block(self) -> Iterator[bytes]:
        if self._open_type == "thinking":
            yield self._block_delta("signature_delta", signature=signature_for("".join(self._omitted)))
            self._omitted.clear()
        if self._open_type:
            yield _event("content_block_stop", index=self._index)
        self._open_type = None


def _event(kind: str, **fields: Any) -> bytes:
    return sse_event({"type": kind, **fields}, kind)


def _thinking_block(thinking: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": thinking, "signature": signature}


def _tool_use_block(call: ToolCallDelta, arguments: Any) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _parse_input(arguments: str, *, may_be_cut: bool) -> Any:
    """Parses a call's arguments. One that was cut off keeps the values that are whole, as in a stream."""
    if not may_be_cut:
        return from_json(arguments.encode())
    with suppress(ValueError):
        return pydantic_core.from_json(arguments, allow_partial=True)
    return {}


def _ending(delta: Delta) -> Json:
    if delta.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_string}
    return {"stop_reason": _STOP_REASONS[delta.finish_reason or "stop"], "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """The counts of input add up to the prompt. Caching costs nothing, so no token counts as written."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
