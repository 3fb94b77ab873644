"""Chat messages as clients send them, and their conversion to what chat templates expect."""

from contextlib import suppress
from typing import Any, Literal

from pydantic import Field, model_validator

from octavo.server.protocol.content import Parts, base64_url, located, with_media_as_notes
from octavo.server.protocol.json_limits import from_json
from octavo.server.protocol.refusals import REFUSED_IN_MESSAGES, refuse_extras
from octavo.server.protocol.toolbox import FREE_TEXT_KEY
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.text.chat import ImagePart, Message, Part, content_of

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
    content: Parts | None = None
    images: list[str] = Field([], description="Images in base64, to go before the content, as in Ollama.")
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

    @property
    def has_images(self) -> bool:
        return bool(self.images) or any(isinstance(part, ImagePart) for part in self.content or ())

    def for_template(self, param: str) -> Message:
        """Converts the message for a chat template. `param` is its path in the body, for errors.

        Templates ask whether a key is there, so an empty one is left out.
        """
        refuse_extras(self, REFUSED_IN_MESSAGES, f"{param}.")
        message: Message = {"role": "system" if self.role == "developer" else self.role}
        attached: list[Part] = [ImagePart(base64_url(image)) for image in self.images]
        parts = located(attached, f"{param}.images", self.role)
        parts += located(self.content or [], f"{param}.content", self.role)
        if self.role == "assistant":
            message["content"] = content_of(parts) or self.refusal
            calls = [call.for_template(f"{param}.tool_calls[{n}]") for n, call in enumerate(self.tool_calls)]
            extras = {"reasoning_content": self.reasoning_content or self.reasoning, "tool_calls": calls}
            message |= {key: value for key, value in extras.items() if value}
        else:
            message["content"] = content_of(parts or required(self.content, f"{param}.content"))
        if self.role == "tool":
            message["tool_call_id"] = required(self.tool_call_id, f"{param}.tool_call_id")
        if self.name:
            message["name"] = self.name
        return message


def template_messages(messages: list[ChatMessage]) -> list[Message]:
    return [message.for_template(f"messages[{number}]") for number, message in enumerate(messages)]
