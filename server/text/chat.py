"""A conversation and its tools, whichever protocol they came by."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

# A message as transformers takes it: a tool call's arguments are parsed JSON, and its content is a `Content`.
Message: TypeAlias = dict[str, Any]
# OpenAI's, from the least.
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class ImagePart:
    """An image in a message, which has not been read yet."""

    url: str = field(repr=False)  # empty if the request gave none
    detail: str = "auto"
    path: str = ""  # in the request's body, for errors
    is_result: bool = False  # a tool gave it


Part: TypeAlias = str | ImagePart
Content: TypeAlias = str | list[Part]  # a list only if there is an image, from the user or a tool


def content_of(parts: Iterable[Part]) -> Content:
    """Makes a message's content. With no image, it is the parts joined by newlines."""
    parts = list(parts)
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def left_out_note(kind: str) -> str:
    """Tells the model that a tool's result had something that it cannot be shown, such as an "image"."""
    article = "An" if kind[0] in "aeiou" else "A"
    return f"[{article} {kind} was left out here, because the model reads only text.]"


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False  # whether to refuse a schema that cannot be enforced in full
    listed: bool = True  # if not, a message defines it, and the prompt's list of tools stays as it was

    def for_template(self) -> dict[str, Any]:
        """Returns the tool in OpenAI's form, which is what chat templates expect."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Chat:
    """A request's messages and tools, whichever protocol it came by."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: list[str] | None = None  # the names of the tools that may be called; None allows all
    parallel: bool = True  # OpenAI's `parallel_tool_calls`
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: `chat_template_kwargs`
    continues: bool = False  # the reply goes on with the last message, which is the assistant's
    reasoning_budget: int | None = None  # the tokens after which the reasoning is closed

    @property
    def has_calls(self) -> bool:
        return any("tool_calls" in message for message in self.messages)

    @property
    def images(self) -> list[ImagePart]:
        lists = (each["content"] for each in self.messages if isinstance(each["content"], list))
        return [part for parts in lists for part in parts if isinstance(part, ImagePart)]

    def with_images_as_notes(self) -> "Chat":
        def noted(parts: list[Part]) -> Content:
            return content_of(part if isinstance(part, str) else left_out_note("image") for part in parts)

        messages = [
            each | {"content": noted(each["content"])} if isinstance(each["content"], list) else each
            for each in self.messages
        ]
        return replace(self, messages=messages)
