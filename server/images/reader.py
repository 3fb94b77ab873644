"""Reads a request's images, and cuts them into the tiles that a vision tower takes."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TypeAlias

import PIL
from cachetools import LRUCache

from octavo.model.vision import ImageLayout, Tile, Vision
from octavo.server.errors import RequestError
from octavo.server.images.decoding import decode, decoding_bytes, measure
from octavo.server.images.sources import ImageFiles
from octavo.server.settings import EngineSettings
from octavo.server.text.chat import ImagePart

Tiles: TypeAlias = Sequence[Tile]

TILE_CACHE_BYTES = 48 << 20
_MOST_REMEMBERED = 10_000  # digests of files that are known to decode
_DETAILS = ("auto", "low", "high", "original")


@dataclass(frozen=True, eq=False)
class PromptImage:
    """One image of a prompt. It holds the file and no pixels, so a request that waits takes little memory."""

    name: str  # its path in the request's body
    file: bytes = field(repr=False)
    layout: ImageLayout
    digest: bytes  # stands for its tiles, and for the request's `cache_salt`
    _cut: Callable[["PromptImage"], Tiles] = field(repr=False)

    def tiles(self) -> Tiles:
        """Decodes and resizes the image, unless that was done lately. It can take a second."""
        return self._cut(self)


class ImageReader:
    """Reads images for one model. Several threads may use it, and each method may raise RequestError."""

    def __init__(self, vision: Vision, limits: EngineSettings, free_memory: Callable[[], int]) -> None:
        """`free_memory` says how many bytes a decoder may take now."""
        self.vision = vision
        self._limits = limits
        self._free_memory = free_memory
        self._tiles = LRUCache[bytes, Tiles](TILE_CACHE_BYTES, _size_of)
        self._sound = LRUCache[bytes, bool](_MOST_REMEMBERED)
        self._caches_lock = threading.Lock()
        self._decoding_lock = threading.Lock()  # a small file can take hundreds of megabytes to decode

    def read(self, parts: list[ImagePart], salt: str) -> list[PromptImage]:
        """Gets each image's file and finds its layout in the prompt. No pixel is decoded yet."""
        if len(parts) > self._limits.max_images:
            fault = f"A request may have at most {self._limits.max_images:,} images, not {len(parts):,}."
            raise RequestError(fault, "messages", hint="Send fewer, or raise --max-images.")
        files = ImageFiles(self._limits)
        return [self._read(part, files, salt) for part in parts]

    def check(self, image: PromptImage) -> None:
        """Refuses a damaged image. One that comes again, as a chat's do, is not decoded for this again."""
        with self._caches_lock:
            is_sound = self._sound.get(image.digest)
        if not is_sound:
            image.tiles()

    def _read(self, part: ImagePart, files: ImageFiles, salt: str) -> PromptImage:
        name = part.path
        if not part.url:
            hint = "Octavo stores no files, so send a data: URL in place of an id."
            raise RequestError(f"{name}: the image has no URL and no data.", name, "invalid_value", hint=hint)
        if part.detail not in _DETAILS:
            raise RequestError(f"{name}: detail must be one of {', '.join(_DETAILS)}.", name, "invalid_value")
        file = files.read(part.url, name)
        width, height = measure(file, name, self._limits.max_image_pixels)
        layout = self.vision.layout(width, height, self.vision.low_tokens if part.detail == "low" else None)
        # Pages on disk outlive an upgrade of Pillow, which may change the pixels.
        identity = repr((salt, sha256(file).digest(), layout.grids, layout.sizes, PIL.__version__))
        return PromptImage(name, file, layout, sha256(identity.encode()).digest(), self._cut)

    def _cut(self, image: PromptImage) -> Tiles:
        if tiles := self._cached_tiles(image):
            return tiles
        with self._decoding_lock:
            if tiles := self._cached_tiles(image):  # another request has just had the same image
                return tiles
            tiles = self._decoded_tiles(image)
            with self._caches_lock:
                self._sound[image.digest] = True
                if _size_of(tiles) <= self._tiles.maxsize:
                    self._tiles[image.digest] = tiles
        return tiles

    def _decoded_tiles(self, image: PromptImage) -> Tiles:
        """Looks at the free memory first, since running out of it in a container would end every request."""
        if decoding_bytes(image.file, image.name) <= self._free_memory():
            with suppress(MemoryError):  # under a ulimit
                return self.vision.tiles(decode(image.file, image.name), image.layout)
        fault = f"{image.name}: the server has too little free memory to decode an image of this size."
        raise RequestError(fault, image.name, "image_too_large", hint="Scale it down.")

    def _cached_tiles(self, image: PromptImage) -> Tiles | None:
        with self._caches_lock:
            return self._tiles.get(image.digest)


def _size_of(tiles: Tiles) -> int:
    return sum(tile.nbytes for tile in tiles)
