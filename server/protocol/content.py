"""The content of a message as clients send it: a string, or a list of texts and images."""

from dataclasses import replace
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, PlainValidator

from octavo.server.errors import RequestError
from octavo.server.text.chat import ImagePart, Part, left_out_note

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
_IMAGE_PARTS = ("image", "image_url", "input_image", "computer_screenshot")
_OTHER_MEDIA = {
    **dict.fromkeys(("file", "input_file", "document"), "file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio clip"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}
_SCHEMA = str | list[dict[str, str | dict[str, str]]]


def with_media_as_notes(result: Any) -> Any:
    """Puts a note in place of each part of a tool's result that no model can be shown.

    A user who attaches a file can be refused and leave it out. An agent whose tool returned one would send
    it with every later turn, and never recover.
    """
    if not isinstance(result, list):
        return result
    return [_as_note(part) for part in result]


def _as_note(part: Any) -> Any:
    match part:
        case {"type": str(kind)} if kind in _OTHER_MEDIA:
            return {"type": "text", "text": left_out_note(_OTHER_MEDIA[kind])}
    return part


def _joined_text(content: Any) -> str:
    return "\n".join(map(_text, _as_list(content)))


def _parts(content: Any) -> list[Part]:
    return [
        _image(part) if isinstance(part, dict) and part.get("type") in _IMAGE_PARTS else _text(part)
        for part in _as_list(content)
    ]


def _as_list(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("must be a string or a list of text parts")
    return content


def _text(part: Any) -> str:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind), "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise ValueError(f"parts of type {kind!r:.40} are not supported; send text only")
    raise ValueError('each part must look like {"type": "text", "text": "..."}')


def _image(part: dict[str, Any]) -> ImagePart:
    """Takes an image as OpenAI, Anthropic, transformers or MCP spells it.

    One that has no URL is refused only later, since a model that reads only text may get a note instead.
    """
    source = part.get("image_url") or part.get("source") or part.get("image") or part
    source = source if isinstance(source, dict) else {"url": source}
    detail = str(source.get("detail") or part.get("detail") or "auto")
    match source:
        case {"url": str(url)}:
            return ImagePart(url, detail)
        case {"data": str(data)}:
            return ImagePart(base64_url(data), detail)
    return ImagePart("", detail)


def base64_url(data: str) -> str:
    """Makes a data: URL of an image's base64, unless the client has done so where it should not."""
    return data if data.startswith("data:") else f"data:;base64,{data}"


def located(parts: list[Part], param: str, role: str) -> list[Part]:
    """Gives each image its path in the body, under the field `param`. `role` says whose the parts are."""
    if role not in ("user", "tool") and any(isinstance(part, ImagePart) for part in parts):
        fault = f"{param}: only a user's message or a tool's result may have an image."
        raise RequestError(fault, param, "invalid_value", hint="In this message, send text only.")
    return [
        part if isinstance(part, str) else replace(part, path=f"{param}[{n}]", is_result=role == "tool")
        for n, part in enumerate(parts)
    ]


Text: TypeAlias = Annotated[
    str, PlainValidator(_joined_text, json_schema_input_type=str | list[dict[str, str]])
]
Parts: TypeAlias = Annotated[list[Part], PlainValidator(_parts, json_schema_input_type=_SCHEMA)]
ResultParts: TypeAlias = Annotated[
    Parts, BeforeValidator(with_media_as_notes, json_schema_input_type=_SCHEMA)
]
