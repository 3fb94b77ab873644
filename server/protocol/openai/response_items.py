"""The input items of /v1/responses, and the messages that they amount to."""

import base64
import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from octavo.server.protocol.content import Parts, ResultParts, located
from octavo.server.protocol.messages import ChatMessage, CustomCall, FunctionCall, ToolCall
from octavo.server.protocol.replies import Json
from octavo.server.protocol.toolbox import MAX_TOOLS, OfferedTool, Toolbox
from octavo.server.protocol.tools import ToolSpec
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.text.chat import ImagePart, Message, Part, content_of, left_out_note

_HOSTED_CALLS = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "computer", "mcp"),
    *("shell", "local_shell", "apply_patch", "clock", "video_read", "video_metadata"),
)
# What the hosted tools of another server have left in a conversation.
_HOSTED_ITEMS = (
    *(f"{tool}_{part}" for tool in _HOSTED_CALLS for part in ("call", "call_output")),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "program", "program_output"),
    *("current_time_reminder", "reasoning_deadline"),
)
_BRING_TOOLS = ("additional_tools", "tool_search_output")
_PACKED_PREFIX = "octavo:"


def _summary_texts(summary: Any) -> list[str]:
    """Takes the texts of a reasoning item's summary. It is only a stand-in, so no shape of it is an error."""
    parts = summary if isinstance(summary, list) else []
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return [text for text in texts if isinstance(text, str)]


class Item(RequestModel):
    """One input item. Which fields it needs depends on its type."""

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "additional_tools",
        "item_reference",
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Annotated[list[str], BeforeValidator(_summary_texts, json_schema_input_type=list[Any])] = []
    encrypted_content: str = ""
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: ResultParts | None = None
    execution: Literal["client", "server"] = "client"
    tools: list[ToolSpec] = Field([], max_length=MAX_TOOLS)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        if item.get("type") in _HOSTED_ITEMS:
            return {"type": "tool_search_call", "execution": "server"}  # and so it is left out like that one
        if {key for key, value in item.items() if value is not None} == {"id"}:
            return item | {"type": "item_reference"}
        return item

    @property
    def is_left_out(self) -> bool:
        """Whether it only records the work of a hosted tool."""
        return self.type == "tool_search_call" and self.execution == "server"

    @property
    def has_images(self) -> bool:
        return any(isinstance(part, ImagePart) for part in (*(self.content or ()), *(self.output or ())))

    def tool_specs(self, param: str) -> Iterator[tuple[str, ToolSpec]]:
        """Yields the tools that the item brings, each after its path in the body."""
        if self.type in _BRING_TOOLS:
            for number, spec in enumerate(self.tools):
                yield f"{param}.tools[{number}]", spec

    def offered_tools(self, param: str) -> Iterator[OfferedTool]:
        return (tool for path, spec in self.tool_specs(param) for tool in spec.offered(path))

    def for_template(self, param: str, toolbox: Toolbox) -> Message | None:
        """Converts the item to a message, unless it tells the model nothing. `param` is its path."""
        if self.is_left_out:
            return None
        if self.type in _BRING_TOOLS:
            return self._about_tools(param, toolbox)
        if self.type == "message":
            role = required(self.role, f"{param}.role")
            parts = (
                (self.content or []) if role == "assistant" else required(self.content, f"{param}.content")
            )
            content = content_of(located(parts, f"{param}.content", role))
            return {"role": "system" if role == "developer" else role, "content": content}
        if self.type == "reasoning":
            reasoning = self._reasoning(param) or "\n".join(self.summary)
            return {"role": "assistant", "content": "", "reasoning_content": reasoning} if reasoning else None
        if self.type.endswith("_call"):
            call = ToolCall(id=required(self.call_id, f"{param}.call_id"), function=self._function(param))
            return ChatMessage(role="assistant", tool_calls=[call]).for_template(param)
        if self.call_id is None and self.name:  # a result that no call asked for, such as a notification
            report = [f"The tool {self.name} reports:", *self._result(param)]
            return {"role": "user", "content": content_of(report)}
        call_id = required(self.call_id, f"{param}.call_id")
        return {"role": "tool", "content": content_of(self._result(param)), "tool_call_id": call_id}

    def as_resource(self, item_id: str, *, keeps_images: bool = True) -> Json:
        """Writes a valid item as OpenAI lists it. Read as an item again, it gives the same message.

        Without `keeps_images`, a result has the notes that a model which reads only text gets for them.
        """
        fields: Json
        if self.type == "message":
            fields = {"role": self.role, "content": _message_parts(self.role, self.content or [])}
        elif self.type == "reasoning":
            reasoning = self._reasoning(item_id)
            summary = [{"type": "summary_text", "text": text} for text in self.summary]
            content = [{"type": "reasoning_text", "text": reasoning}] if reasoning else []
            fields = {"summary": summary, "content": content}
        elif self.type in _BRING_TOOLS:
            fields = {"tools": [spec.in_responses_form() for spec in self.tools]}
            is_search = self.type == "tool_search_output"
            fields |= (
                {"call_id": self.call_id, "execution": self.execution} if is_search else {"role": "developer"}
            )
        elif self.type.endswith("_output"):
            parts = self.output or []
            if not keeps_images:
                parts = [part if isinstance(part, str) else left_out_note("image") for part in parts]
            joined = content_of(parts)
            output = joined if isinstance(joined, str) else _message_parts("user", joined)
            fields = self.model_dump(include={"call_id", "name"}, exclude_none=True) | {"output": output}
        elif self.type == "tool_search_call":
            fields = {"call_id": self.call_id, "execution": self.execution, "arguments": self.arguments}
        else:
            text_key = "input" if self.type == "custom_tool_call" else "arguments"
            fields = self.model_dump(include={"call_id", "name", "namespace", text_key}, exclude_none=True)
        return {"id": item_id, "type": self.type, "status": "completed", **fields}

    def _reasoning(self, param: str) -> str:
        parts = located(self.content or [], f"{param}.content", "assistant")
        return "\n".join(map(str, parts)) or _unpacked(self.encrypted_content)

    def _function(self, param: str) -> FunctionCall:
        if self.type == "tool_search_call":
            return FunctionCall(name="tool_search", arguments=self.arguments)
        name = required(self.name, f"{param}.name")
        if self.type == "custom_tool_call":
            return CustomCall(name=name, namespace=self.namespace, input=self.input).as_function()
        return FunctionCall(name=name, namespace=self.namespace, arguments=self.arguments)

    def _result(self, param: str) -> list[Part]:
        return located(required(self.output, f"{param}.output"), f"{param}.output", "tool")

    def _about_tools(self, param: str, toolbox: Toolbox) -> Message | None:
        """Answers the model's search, or announces the tools that the start of the prompt does not list."""
        is_result = self.type == "tool_search_output" and self.execution == "client"
        functions = map(toolbox.function_for, self.offered_tools(param))
        shown = (each.for_template()["function"] for each in functions if is_result or not each.listed)
        listing = "\n".join(json.dumps(each, ensure_ascii=False) for each in shown)
        text = f"You can now call these functions:\n{listing}" if listing else "No tools were found."
        if is_result:
            return {
                "role": "tool",
                "content": text,
                "tool_call_id": required(self.call_id, f"{param}.call_id"),
            }
        return {"role": "system", "content": text} if listing else None


def template_turns(items: Iterable[tuple[str, Item]], toolbox: Toolbox) -> Iterator[Message]:
    """Converts items, each after its path in the body, to messages.

    The reasoning, text and calls of one turn become one message. So the template writes the turn as the model
    did, and the prompt is found in the prefix cache.
    """
    messages = filter(None, (item.for_template(param, toolbox) for param, item in items))
    for role, group in groupby(messages, key=lambda message: message["role"]):
        if role == "assistant":
            yield from map(_merged, _turns(list(group)))
        else:
            yield from group


def pack_reasoning(text: str) -> str:
    """Makes an `encrypted_content`, for clients that send only that back. It hides nothing, and need not."""
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def _unpacked(encrypted_content: str) -> str:
    """Undoes `pack_reasoning`. Another server's reasoning cannot be read, and comes out empty."""
    if not encrypted_content.startswith(_PACKED_PREFIX):
        return ""
    try:
        return base64.b64decode(encrypted_content.removeprefix(_PACKED_PREFIX)).decode()
    except ValueError:
        return ""


def _turns(parts: list[Message]) -> Iterator[list[Message]]:
    """Splits the assistant's consecutive items into turns. Text ends a turn, unless the items make a call."""
    has_calls = any("tool_calls" in part for part in parts)
    start = 0
    for end, part in enumerate(parts, start=1):
        if end == len(parts) or (part["content"] and not has_calls):
            yield parts[start:end]
            start = end


def _merged(parts: list[Message]) -> Message:
    def joined(key: str) -> str:
        return "\n\n".join(part[key] for part in parts if part.get(key))

    calls = [call for part in parts for call in part.get("tool_calls", ())]
    extras = {"reasoning_content": joined("reasoning_content"), "tool_calls": calls}
    return {"role": "assistant", "content": joined("content")} | {
        key: each for key, each in extras.items() if each
    }


def _message_parts(role: str | None, parts: list[Part]) -> list[Json]:
    if role == "assistant":
        return [{"type": "output_text", "text": text, "annotations": [], "logprobs": []} for text in parts]
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": part.url, "detail": part.detail}
        for part in parts
    ]
