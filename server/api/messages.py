"""Chat messages as clients send them, and as templates expect them."""

from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from octavo.server.api.body import Shape


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("must be a string or a list of text parts")
    return "\n".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"parts of type {kind!r:.40} are not supported; send text only")
    raise ValueError('each part must look like {"type": "text", "text": "..."}')


Content = Annotated[str, PlainValidator(_text, json_schema_input_type=str | list[dict[str, str]])]


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = {"role": "system" if self.role == "developer" else self.role, "content": self.content}
        return message | {"name": self.name} if self.name else message
