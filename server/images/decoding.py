"""Decodes an image file as a browser shows it: upright, in 8-bit RGB, and over white where it is clear."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from octavo.server.errors import RequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow's other decoders are never offered a stranger's file
_OTHER_FORMATS = {  # that people send, each with how its files start
    "a HEIC image": rb"....ftyp(hei[cx]|m[is]f1)",
    "an AVIF image": rb"....ftypavi[fs]",
    "a TIFF image": rb"II\*\0|MM\0\*",
    "a BMP image": rb"BM....\0\0\0\0",
    "a PDF": rb"%PDF-",
    "a web page": rb"(?i)\s*<(!doctype html|html)",
    "an SVG image": rb"(<\?xml.*)?<svg",
}

# Resizing takes memory for each row and column, so a thin image must not have millions of them.
_LONGEST_SIDE = 65_535
# Each scan of a progressive JPEG is a pass over all its pixels, and takes only a few bytes of the file.
_MOST_JPEG_SCANS = 500
_START_OF_SCAN = b"\xff\xda"
_TRANSPOSITIONS = {  # by EXIF orientation; the last four swap the width and the height
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def measure(file: bytes, name: str, most_pixels: int) -> tuple[int, int]:
    """Returns an image's upright width and height, from its header alone.

    It raises a RequestError that starts with `name` if the file is no image, or would be costly to decode.
    """
    with _opened(file, name) as image:
        width, height = image.size
        is_sideways = _orientation(image) >= 5
        scans = file.count(_START_OF_SCAN) if image.info.get("progressive") else 0
    if width * height > most_pixels:
        fault = f"{name}: an image may have at most {most_pixels:,} pixels, not {width:,} by {height:,}."
        raise RequestError(fault, name, "image_too_large", hint="Scale it down, or raise --max-image-pixels.")
    if max(width, height) > _LONGEST_SIDE:
        fault = f"{name}: an image may have at most {_LONGEST_SIDE:,} pixels on a side."
        raise RequestError(fault, name, "image_too_large", hint="Scale it down.")
    if scans > _MOST_JPEG_SCANS:
        fault = f"{name}: a progressive JPEG may have at most {_MOST_JPEG_SCANS} scans."
        raise RequestError(fault, name, "image_too_large", hint="Save it again.")
    return (height, width) if is_sideways else (width, height)


def media_type(file: bytes, name: str) -> str:
    with _opened(file, name) as image:
        return "image/jpeg" if image.format == "MPO" else f"image/{image.format}".lower()


def decoding_bytes(file: bytes, name: str) -> int:
    """Estimates the most memory that `decode` takes.

    Pillow has 4 bytes for a pixel, and an image may exist as stored, over white, and turned. WebP's decoder
    has two canvases of its own.
    """
    with _opened(file, name) as image:
        return image.width * image.height * 4 * (5 if image.format == "WEBP" else 3)


def decode(file: bytes, name: str) -> Image.Image:
    """Decodes a file that `measure` has accepted. An animation gives its first frame."""
    with _opened(file, name) as image:
        return as_shown(image)


def as_shown(image: Image.Image) -> Image.Image:
    """Returns an image of any mode and orientation as an upright one in RGB."""
    transposition = _TRANSPOSITIONS.get(_orientation(image))
    shown = _in_rgb(_in_8_bits(image))
    return shown if transposition is None else shown.transpose(transposition)


@contextmanager
def _opened(file: bytes, name: str) -> Iterator[Image.Image]:
    """Opens a file by its content, whatever type it was said to have, and words any failure to read it."""
    try:
        yield Image.open(io.BytesIO(file), formats=FORMATS)
    except MemoryError:
        raise
    except Image.DecompressionBombError:
        fault = f"{name}: the image has far too many pixels."
        raise RequestError(
            fault, name, "image_too_large", hint="Scale it to within --max-image-pixels."
        ) from None
    except UnidentifiedImageError:
        raise RequestError(f"{name}: {_why_unknown(file)}.", name, "invalid_image") from None
    except Exception as error:  # Pillow reports damage with OSError, SyntaxError, ValueError and others
        raise RequestError(f"{name}: the image is damaged: {error!s:.200}.", name, "invalid_image") from None


def _why_unknown(file: bytes) -> str:
    """Says what a file is that none of the decoders takes, so that a sound one is not called damaged."""
    if not file:
        return "the image's file is empty"
    for kind, signature in _OTHER_FORMATS.items():
        if re.match(signature, file[:1024], re.DOTALL):
            return f"the file is {kind}. Convert it to PNG, JPEG, WebP or GIF"
    return "the image is damaged, or is not a PNG, JPEG, WebP or GIF"


def _orientation(image: Image.Image) -> int:
    """Reads the EXIF orientation. Where that is missing or damaged, the image is upright as it is."""
    with suppress(Exception):
        # A PNG's own method would decode the pixels, to look for EXIF after them, where it does not belong.
        if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _TRANSPOSITIONS:
            return int(orientation)
    return 1


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey, which `convert` would clip to white. Pillow scales 16-bit colour itself."""
    if not image.mode.startswith("I;16"):
        return image
    samples = np.asarray(image)
    grey = (samples >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _in_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        page = Image.new("RGB", image.size, "white")
        page.paste(layer, mask=layer)
        return page
    return image if image.mode == "RGB" else image.convert("RGB")
