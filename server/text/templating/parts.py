"""Shows a template where a message's images are.

While turns are rearranged, a message is one string, in which the model's placeholder stands for each image.
That is a control token, which escaped text never has. So no user can write one.
"""

from dataclasses import dataclass

from octavo.server.text.chat import Message, Part


def with_placeholders(message: Message, placeholder: str) -> Message:
    """Makes one string of an escaped message's parts. Only two texts in a row get a newline between them."""
    if not isinstance(message["content"], list):
        return message
    pieces = []
    previous: Part | None = None
    for part in message["content"]:
        if isinstance(previous, str) and isinstance(part, str):
            pieces.append("\n")
        pieces.append(part if isinstance(part, str) else placeholder)
        previous = part
    return message | {"content": "".join(pieces)}


@dataclass(frozen=True)
class ContentShape:
    """When a template gets a message's content as a list of parts, as transformers' processors give it."""

    placeholder: str = ""  # what the template writes for an image
    needs_parts: bool = False  # it would drop a string
    roles_with_images: tuple[str, ...] = ()  # in the messages of others, the placeholder stays in the text

    def apply(self, message: Message) -> Message:
        content = message["content"]
        if not isinstance(content, str):
            return message
        if message["role"] in self.roles_with_images and self.placeholder in content:
            first, *others = content.split(self.placeholder)
            parts = _text_parts(first)
            for text in others:
                parts += [{"type": "image"}, *_text_parts(text)]
            return message | {"content": parts}
        return message | {"content": [{"type": "text", "text": content}]} if self.needs_parts else message


def _text_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []
