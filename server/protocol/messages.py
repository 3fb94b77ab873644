"""Chat messages as clients send them, and their conversion to what chat templates expect."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from octavo.server.protocol.json_limits import from_json
from octavo.server.protocol.refusals import REFUSED_IN_MESSAGES, refuse_extras
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.text.chat import Message

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")


def _content_text(content: Any) -> str:
    """Flattens a message's content, which is a string or a list of parts, into one string."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("must be a string or a list of text parts")
    return "\n".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind), "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise ValueError(f"parts of type {kind!r:.40} are not supported; send text only")
    raise ValueError('each part must look like {"type": "text", "text": "..."}')


Content = Annotated[str, PlainValidator(_content_text, json_schema_input_type=str | list[dict[str, str]])]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class FunctionCall(RequestModel):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(RequestModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        """Converts the call for a chat template, which expects its arguments parsed."""
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            with suppress(ValueError):  # a call that was cut off stays as its text
                arguments = from_json(arguments.encode())
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.function.name, "arguments": arguments},
        }


class ChatMessage(RequestModel):
    role: Role
    content: Content | None = None
    name: str | None = None
    refusal: str = ""
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it, which its router puts in place of the other
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    def for_template(self, param: str) -> Message:
        """Converts the message for a chat template. `param` is its path in the body, for errors.

        Templates ask whether a key is there, so an empty one is left out.
        """
        refuse_extras(self, REFUSED_IN_MESSAGES, f"{param}.")
        message: Message = {"role": "system" if self.role == "developer" else self.role}
        if self.role == "assistant":
            message["content"] = self.content or self.refusal
            calls = [call.for_template() for call in self.tool_calls]
            extras = {"reasoning_content": self.reasoning_content or self.reasoning, "tool_calls": calls}
            message |= {key: value for key, value in extras.items() if value}
        else:
            message["content"] = required(self.content, f"{param}.content")
        if self.role == "tool":
            message["tool_call_id"] = required(self.tool_call_id, f"{param}.tool_call_id")
        if self.name:
            message["name"] = self.name
        return message


def template_messages(messages: list[ChatMessage]) -> list[Message]:
    return [message.for_template(f"messages[{number}]") for number, message in enumerate(messages)]
