"""Words the deltas as a response's output items, and as the typed events that build them."""

import secrets
import time
from collections.abc import Iterator

from octavo.model.tokenizer import Tokenizer
from octavo.server.api.errors import error_object
from octavo.server.api.replies import Json, event
from octavo.server.engine.request import Delta, Usage
from octavo.server.errors import RequestError
from octavo.server.protocol.logprobs import chat_logprobs


class ResponsesDialect:
    """An item is open until the next one begins. Each event is encoded at once, so it shows that moment."""

    def __init__(self, settings: Json, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._sent = tokenizer, 0
        self._items: list[Json] = []
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._items,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            "store": False,
            "truncation": "disabled",
            **settings,
        }

    def whole(self, choices: list[Delta]) -> Json:
        list(self.events(choices[0]))
        return self._response

    def opening(self) -> Iterator[bytes]:
        yield self._event("response.created", response=self._response)
        yield self._event("response.in_progress", response=self._response)

    def events(self, delta: Delta) -> Iterator[bytes]:
        if delta.reasoning:
            yield from self._add_reasoning(delta.reasoning)
        if delta.text or delta.logprobs:
            yield from self._add_text(delta.text, chat_logprobs(delta.logprobs or [], self._tokenizer))
        for call in delta.calls:
            if call.id:
                yield from self._open(
                    "fc", type="function_call", call_id=call.id, name=call.name, arguments=""
                )
            if call.arguments:
                self._items[-1]["arguments"] += call.arguments
                yield self._item_event("function_call_arguments.delta", delta=call.arguments)
        if delta.usage:
            if not self._items:
                yield from self._add_text("", [])
            status = "incomplete" if delta.finish_reason == "length" else "completed"
            yield from self._close(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            self._response |= {"status": status, "incomplete_details": details, "usage": _usage(delta.usage)}

    def closing(self) -> Iterator[bytes]:
        yield self._event(f"response.{self._response['status']}", response=self._response)

    def failure(self, error: RequestError) -> Iterator[bytes]:
        # The documented event has its fields at the top, but the official clients raise only on `error`.
        yield self._event(
            "error", code=error.code, message=error.message, param=error.param, **error_object(error)
        )
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        yield from self.closing()

    def _add_reasoning(self, text: str) -> Iterator[bytes]:
        if not self._items:
            yield from self._open("rs", type="reasoning", summary=[], content=[])
            yield self._open_part(type="reasoning_text", text="")
        self._items[-1]["content"][0]["text"] += text
        yield self._item_event("reasoning_text.delta", content_index=0, delta=text)

    def _add_text(self, text: str, logprobs: list[Json]) -> Iterator[bytes]:
        if not self._items or self._items[-1]["type"] != "message":
            yield from self._open("msg", type="message", role="assistant", content=[])
            yield self._open_part(type="output_text", text="", annotations=[], logprobs=[])
        part = self._items[-1]["content"][0]
        part["text"] += text
        part["logprobs"] += logprobs
        yield self._item_event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _open(self, prefix: str, **fields: object) -> Iterator[bytes]:
        if self._items:
            yield from self._close("completed")
        self._items.append({"id": _new_id(prefix), "status": "in_progress", **fields})
        yield self._event(
            "response.output_item.added", output_index=len(self._items) - 1, item=self._items[-1]
        )

    def _open_part(self, **part: object) -> bytes:
        self._items[-1]["content"].append(part)
        return self._item_event("content_part.added", content_index=0, part=part)

    def _close(self, status: str) -> Iterator[bytes]:
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "function_call":
            yield self._item_event(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        else:
            (part,) = item["content"]
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **whole)
            yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._event("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _item_event(self, kind: str, /, **fields: object) -> bytes:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(f"response.{kind}", **place, **fields)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        self._sent += 1
        return event({"type": kind, "sequence_number": self._sent - 1, **fields}, kind)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
