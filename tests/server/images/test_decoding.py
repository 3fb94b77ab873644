"""Each kind of file gives the picture that was drawn, and a bad one is refused by name."""

import io
import random
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from octavo.server.errors import RequestError
from octavo.server.images.decoding import decode, measure
from tests.support.image_files import png, saved

NAME = "messages[1].content[2]"
MOST_PIXELS = 8192 * 8192
RED, BLUE, WHITE, GREY = (255, 0, 0), (0, 0, 255), (255, 255, 255), (128, 128, 128)


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), left)
    image.paste(Image.new(mode, (16, 16), right), (16, 0))
    return image


def in_palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, *BLUE])
    return image


def in_16_bits(left, right):
    return Image.fromarray(np.array([[left] * 16 + [right] * 16] * 16, np.uint16))


FLAG = halves("RGB", RED, BLUE)
CLEAR = halves("RGBA", (*RED, 255), (0, 0, 0, 0))
DEEP_ROW = b"\0" + struct.pack(">96H", *[0xFFFF, 0, 0] * 16, *[0x8080] * 48)
FILES = {
    "PNG": (saved(FLAG), RED, BLUE),
    "JPEG": (saved(FLAG, "JPEG", quality=95), RED, BLUE),
    "progressive JPEG": (saved(FLAG, "JPEG", quality=95, progressive=True), RED, BLUE),
    "WebP": (saved(FLAG, "WEBP", lossless=True), RED, BLUE),
    "animated GIF": (saved(FLAG, "GIF", save_all=True, append_images=[ImageOps.mirror(FLAG)]), RED, BLUE),
    "palette": (saved(in_palette()), RED, BLUE),
    "clear palette": (saved(in_palette(), transparency=1), RED, WHITE),
    "clear GIF": (saved(in_palette(), "GIF", transparency=1), RED, WHITE),
    "clear PNG": (saved(CLEAR), RED, WHITE),
    "clear WebP": (saved(CLEAR, "WEBP", lossless=True), RED, WHITE),
    "one clear colour": (saved(FLAG, transparency=BLUE), RED, WHITE),
    "half clear grey": (saved(halves("LA", (0, 127), (0, 0))), GREY, WHITE),
    "grey": (saved(halves("L", 128, 255), "JPEG"), GREY, WHITE),
    "one bit": (saved(halves("1", 0, 1)), (0, 0, 0), WHITE),
    "CMYK": (saved(halves("CMYK", (0, 255, 255, 0), (255, 255, 0, 0)), "JPEG", quality=95), RED, BLUE),
    "16-bit grey": (saved(in_16_bits(0x8080, 0xFFFF)), GREY, WHITE),
    "clear 16-bit grey": (saved(in_16_bits(0x8080, 300), transparency=300), GREY, WHITE),
    "16-bit colour": (png(32, 16, DEEP_ROW * 16, depth=16), RED, GREY),
    "damaged EXIF": (saved(FLAG, exif=b"Exif\0\0nonsense"), RED, BLUE),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_what_was_drawn(kind):
    file, left, right = FILES[kind]
    image = decode(file, NAME)
    assert (image.mode, image.size, measure(file, NAME, MOST_PIXELS)) == ("RGB", (32, 16), (32, 16))
    np.testing.assert_allclose([image.getpixel((4, 8)), image.getpixel((28, 8))], [left, right], atol=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_turned_as_pillow_turns_it(kind):
    drawn = FLAG.copy()
    drawn.paste(WHITE, (0, 0, 8, 8))
    seen = set()
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        file = saved(drawn, kind, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        assert measure(file, NAME, MOST_PIXELS) == expected.size
        assert decode(file, NAME).tobytes() == expected.tobytes()
        seen.add(expected.tobytes())
    assert len(seen) == 8


def with_many_scans():
    file = FILES["progressive JPEG"][0]
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    return file[:-2] + last_scan * 500 + file[-2:]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (png(50_000, 50_000), "--max-image-pixels"),
        (png(8193, 8192), "not 8,193 by 8,192"),
        (png(1, 1_000_000), "65,535 pixels on a side"),
        (b"GIF89a" + struct.pack("<HH", 50_000, 50_000) + FILES["clear GIF"][0][10:], "--max-image-pixels"),
        (with_many_scans(), "500 scans"),
        (saved(FLAG, "TIFF"), "is a TIFF image. Convert it to PNG"),
        (saved(FLAG, "BMP"), "is a BMP"),
        (saved(FLAG, "PDF"), "is a PDF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is a HEIC"),
        (b"\0\0\0\x20ftypavif\0\0\0\0avifmif1", "is an AVIF"),
        (b'<?xml version="1.0"?>\n<svg/>', "is an SVG"),
        (b"\n<!DOCTYPE html><svg/>", "is a web page"),
        (saved(FLAG, "PPM"), "is not a PNG, JPEG, WebP or GIF"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused_is_never_decoded(monkeypatch, file, words):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    assert measure(png(8192, 8192), NAME, MOST_PIXELS) == (8192, 8192)
    with pytest.raises(RequestError, match=words) as refusal:
        measure(file, NAME, MOST_PIXELS)
    assert refusal.value.message.startswith(f"{NAME}: ")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_damaged(kind):
    file = saved(Image.frombytes("RGB", (64, 64), random.Random(0).randbytes(3 * 64 * 64)), kind)
    with pytest.raises(RequestError, match="damaged") as refusal:
        decode(file[: len(file) // 2], NAME)
    assert (refusal.value.param, refusal.value.status) == (NAME, 400)


@pytest.mark.filterwarnings("ignore")  # Pillow's, of the damage
def test_any_damage_is_refused_or_gives_the_measured_size():
    rng = random.Random(0)
    refused = 0
    for file, _, _ in [*FILES.values()] * 20:
        damaged = bytearray(file)
        damaged[rng.randrange(len(file))] = rng.randrange(256)
        try:
            size = measure(bytes(damaged), NAME, 100_000)
            assert decode(bytes(damaged), NAME).size == size
        except RequestError:
            refused += 1
    assert 0 < refused < 20 * len(FILES)
