"""Puts images' tokens into a prompt, and finds the span of each of their tiles."""

from hashlib import sha256
from typing import NamedTuple

from octavo.model.plan.images import ImageSpan
from octavo.server.errors import RequestError
from octavo.server.images.reader import PromptImage


class PromptTile(NamedTuple):
    """What a tower reads at once, and where its rows go in the prompt."""

    image: PromptImage
    number: int  # among the image's tiles
    span: ImageSpan
    digest: bytes  # stands for its rows


def with_image_tokens(prompt: str, placeholder: str, images: list[PromptImage]) -> str:
    """Replaces each placeholder in a rendered prompt with its image's tokens, spelt out."""
    *befores, end = prompt.split(placeholder)
    if len(befores) != len(images):
        fault = f"The chat template shows {len(befores)} of the request's {len(images)} images."
        raise RequestError(fault, "messages")
    return "".join(text + image.layout.text for text, image in zip(befores, images, strict=True)) + end


def find_tiles(prompt: list[int], image_token: int, images: list[PromptImage]) -> list[PromptTile]:
    """Gives each tile, in order, the next run of image tokens."""
    tiles = []
    position = 0
    for image in images:
        for number, (height, width) in enumerate(image.layout.grids):
            span = ImageSpan(prompt.index(image_token, position), height, width)
            assert prompt[span.start : span.stop] == [image_token] * (height * width)
            tiles.append(PromptTile(image, number, span, sha256(b"%b %d" % (image.digest, number)).digest()))
            position = span.stop
    return tiles
