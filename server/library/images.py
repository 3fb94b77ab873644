"""Lets a Python program put an image into a message as it has it: a PIL image, a `Path` or bytes.

A string is always a URL and never a file's name, since a program may pass on the messages of strangers.
"""

import io
import os
from collections.abc import Mapping
from pathlib import Path

from PIL import Image

from octavo.server.errors import RequestError
from octavo.server.images.decoding import as_shown
from octavo.server.images.sources import data_url

_KEYS = ("image", "path", "image_pil")  # of a part: transformers' two, and vLLM's


def with_images_as_urls(messages: object) -> object:
    """Rewrites such images as the parts that a body would have. Anything else is left to be validated."""
    if not isinstance(messages, list | tuple):
        return messages
    return [_message(message, f"messages[{number}]") for number, message in enumerate(messages)]


def _message(message: object, param: str) -> object:
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple):
        return message
    parts = [_part(part, f"{param}.content[{number}]") for number, part in enumerate(message["content"])]
    return {**message, "content": parts}


def _part(part: object, param: str) -> object:
    if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_pil"):
        return part
    for image in map(part.get, _KEYS):
        if isinstance(image, Image.Image | os.PathLike | bytes):
            return {"type": "image", "url": data_url(_file_of(image, param)), "detail": part.get("detail")}
    if isinstance(part.get("path"), str):
        raise RequestError(f"{param}: a file's name must be a pathlib.Path, and not a string.", param)
    return part


def _file_of(image: Image.Image | os.PathLike[str] | bytes, param: str) -> bytes:
    if isinstance(image, bytes):
        return image
    try:
        if not isinstance(image, Image.Image):
            return Path(image).read_bytes()
        file = io.BytesIO()
        as_shown(image).save(file, "PNG", compress_level=1, icc_profile=None)
    except (OSError, ValueError) as error:
        raise RequestError(f"{param}: the image cannot be read: {error}.", param, "invalid_image") from None
    return file.getvalue()
