"""Chat messages as clients send them, and their conversion to what chat templates expect."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import PlainValidator, model_validator

from octavo.server.protocol.json_limits import from_json
from octavo.server.protocol.refusals import REFUSED_IN_MESSAGES, refuse_extras
from octavo.server.protocol.toolbox import FREE_TEXT_KEY
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.text.chat import Message

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
_MEDIA_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio clip"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}


def left_out_note(kind: str) -> str:
    """Tells the model that a tool's result had something that it cannot be shown, such as an "image"."""
    article = "An" if kind[0] in "aeiou" else "A"
    return f"[{article} {kind} was left out here, because the model reads only text.]"


def with_media_as_notes(result: Any) -> Any:
    """Puts a note in place of each part of a tool's result that is not text.

    A user who attaches an image can be refused and leave it out. An agent whose tool returned one would send
    it with every later turn, and never recover.
    """
    if not isinstance(result, list):
        return result
    return [_as_note(part) for part in result]


def _as_note(part: Any) -> Any:
    match part:
        case {"type": str(kind)} if kind in _MEDIA_PARTS:
            return {"type": "text", "text": left_out_note(_MEDIA_PARTS[kind])}
    return part


def content_texts(content: Any) -> list[str]:
    """Lists the texts of a message's content, which is a string or a list of parts."""
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise ValueError("must be a string or a list of text parts")
    return [_part_text(part) for part in content]


def _content_text(content: Any) -> str:
    return "\n".join(content_texts(content))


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
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""


class CustomCall(RequestModel):
    name: str
    namespace: str | None = None
    input: str = ""

    def as_function(self) -> FunctionCall:
        return FunctionCall(name=self.name, namespace=self.namespace, arguments={FREE_TEXT_KEY: self.input})


class ToolCall(RequestModel):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def for_template(self, param: str) -> dict[str, Any]:
        """Converts the call for a chat template, which expects its arguments parsed.

        A namespace is kept only until `Toolbox.with_calls_renamed` makes it part of the name.
        """
        if self.type == "custom":
            function = required(self.custom, f"{param}.custom").as_function()
        else:
            function = required(self.function, f"{param}.function")
        arguments = function.arguments or {}
        if isinstance(arguments, str):
            with suppress(ValueError):  # a call that was cut off stays as its text
                arguments = from_json(arguments.encode())
        namespace = {"namespace": function.namespace} if function.namespace else {}
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": function.name, **namespace, "arguments": arguments},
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

    @model_validator(mode="before")
    @classmethod
    def _note_media_in_results(cls, message: Any) -> Any:
        match message:
            case {"role": "tool", "content": list(parts)}:
                return message | {"content": with_media_as_notes(parts)}
        return message

    def for_template(self, param: str) -> Message:
        """Converts the message for a chat template. `param` is its path in the body, for errors.

        Templates ask whether a key is there, so an empty one is left out.
        """
        refuse_extras(self, REFUSED_IN_MESSAGES, f"{param}.")
        message: Message = {"role": "system" if self.role == "developer" else self.role}
        if self.role == "assistant":
            message["content"] = self.content or self.refusal
            calls = [call.for_template(f"{param}.tool_calls[{n}]") for n, call in enumerate(self.tool_calls)]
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
