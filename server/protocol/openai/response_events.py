"""The reply of /v1/responses: its output items, and the typed events that build them in a stream."""

import itertools
import time
from collections.abc import Iterator
from contextlib import suppress

from octavo.model.tokenizer import Tokenizer
from octavo.server.engine.request import Delta, Usage
from octavo.server.errors import RequestError
from octavo.server.protocol.json_limits import from_json
from octavo.server.protocol.logprobs import chat_logprobs
from octavo.server.protocol.openai.calls import CallPiece, CallTranslator
from octavo.server.protocol.openai.response_history import Recorder
from octavo.server.protocol.openai.response_items import pack_reasoning
from octavo.server.protocol.replies import Json, error_object, sse_event


class ResponsesEncoder:
    """The `ReplyEncoder` of /v1/responses. It builds up the response object as the deltas come.

    An item is open until the next one begins. Each event is encoded at once, so it shows the response as it
    was at that moment.
    """

    def __init__(
        self,
        echoed_fields: Json,
        tokenizer: Tokenizer,
        calls: CallTranslator,
        recorder: Recorder,
        *,
        packs_reasoning: bool,
    ) -> None:
        """`packs_reasoning` gives reasoning items an `encrypted_content`."""
        self._tokenizer = tokenizer
        self._calls = calls
        self._recorder = recorder
        self._packs_reasoning = packs_reasoning
        self._sequence_numbers = itertools.count()
        self._items: list[Json] = []
        self._response: Json = {
            "id": recorder.response_id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._items,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "store": recorder.stores,
            "truncation": "disabled",
            **echoed_fields,
        }

    def full_reply(self, choices: list[Delta]) -> Json:
        list(self.delta_events(choices[0]))  # making the events is what fills in the response
        return self._response

    def start_events(self) -> Iterator[bytes]:
        yield self._event("response.created", response=self._response)
        yield self._event("response.in_progress", response=self._response)

    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        if delta.reasoning:
            yield from self._add_reasoning(delta.reasoning)
        if delta.text or delta.logprobs:
            yield from self._add_text(delta.text, chat_logprobs(delta.logprobs or [], self._tokenizer))
        for call in delta.calls:
            yield from self._add_call(self._calls.translate(delta.index, call))
        if delta.usage:  # only the last delta has it
            if not self._items:
                yield from self._add_text("", [])
            status = "incomplete" if delta.finish_reason == "length" else "completed"
            yield from self._close_item(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            self._response |= {"status": status, "incomplete_details": details, "usage": _usage(delta.usage)}
            # It is stored before the last event is sent, since a client may use its id at once.
            self._response["store"] = self._recorder.finish(self._response)

    def end_events(self) -> Iterator[bytes]:
        yield self._event(f"response.{self._response['status']}", response=self._response)

    def error_events(self, error: RequestError) -> Iterator[bytes]:
        # The documented event has its fields at the top, but the official clients raise only on `error`.
        yield self._event(
            "error", code=error.code, message=error.message, param=error.param, **error_object(error)
        )
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        self._response["store"] = False
        yield from self.end_events()

    def _add_reasoning(self, text: str) -> Iterator[bytes]:
        if not self._items or self._items[-1]["type"] != "reasoning":
            yield from self._open_item("rs", type="reasoning", summary=[], content=[])
            yield self._open_part(type="reasoning_text", text="")
        self._items[-1]["content"][0]["text"] += text
        yield self._item_event("reasoning_text.delta", content_index=0, delta=text)

    def _add_text(self, text: str, logprobs: list[Json]) -> Iterator[bytes]:
        if not self._items or self._items[-1]["type"] != "message":
            yield from self._open_item("msg", type="message", role="assistant", content=[])
            yield self._open_part(type="output_text", text="", annotations=[], logprobs=[])
        part = self._items[-1]["content"][0]
        part["text"] += text
        part["logprobs"] += logprobs
        yield self._item_event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _add_call(self, piece: CallPiece) -> Iterator[bytes]:
        tool = piece.tool
        if piece.id:
            names = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
            if tool.kind == "function":
                yield from self._open_item(
                    "fc", type="function_call", call_id=piece.id, **names, arguments=""
                )
            elif tool.kind == "custom":
                yield from self._open_item(
                    "ctc", type="custom_tool_call", call_id=piece.id, **names, input=""
                )
            else:
                yield from self._open_item(
                    "tsc", type="tool_search_call", call_id=piece.id, execution="client", arguments=""
                )
        key = "input" if tool.kind == "custom" else "arguments"
        item = self._items[-1]
        item[key] += piece.text
        if piece.text and tool.kind != "tool_search":  # which has no events of its own
            yield self._item_event(f"{item['type']}_{key}.delta", delta=piece.text)

    def _open_item(self, id_prefix: str, **fields: object) -> Iterator[bytes]:
        if self._items:
            yield from self._close_item("completed")
        self._items.append({"id": self._recorder.new_id(id_prefix), "status": "in_progress", **fields})
        yield self._event(
            "response.output_item.added", output_index=len(self._items) - 1, item=self._items[-1]
        )

    def _open_part(self, **part: object) -> bytes:
        self._items[-1]["content"].append(part)
        return self._item_event("content_part.added", content_index=0, part=part)

    def _close_item(self, status: str) -> Iterator[bytes]:
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "function_call":
            yield self._item_event(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        elif item["type"] == "custom_tool_call":
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "tool_search_call":
            with suppress(ValueError):  # a call that was cut off stays as its text
                item["arguments"] = from_json(item["arguments"].encode())
        else:
            (part,) = item["content"]
            if item["type"] == "reasoning" and self._packs_reasoning:
                item["encrypted_content"] = pack_reasoning(part["text"])
            final = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **final)
            yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._event("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _item_event(self, kind: str, /, **fields: object) -> bytes:
        position = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(f"response.{kind}", **position, **fields)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return sse_event({"type": kind, "sequence_number": next(self._sequence_numbers), **fields}, kind)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
