"""Pictures that follow from their names, and a run of a prompt with pictures that needs no scheduler."""

import math
from contextlib import closing
from itertools import groupby, pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from octavo.model.loader import start_backend, start_tower
from octavo.model.plan.batch import Chunk, ImageSpan
from tests.support.backends import one_sequence
from tests.support.tiny import seeded

REPLY_TOKENS = 16
# Widths and heights: usual ones, slivers, and some on the edges of each way of rounding.
SIZES = [(1, 1), (3, 2), (16, 48), (100, 1), (7, 1300), (255, 257), (512, 512), (513, 511), (640, 480)]
SIZES += [(1023, 257), (1080, 1920), (2048, 2047), (2049, 513), (3000, 20), (2480, 3508), (4032, 3024)]


def noise(width, height):
    """Blotches with noise on them, so that a wrong filter or a misplaced patch shows."""
    random = seeded(f"{width}x{height}")
    blotches = random.randint(0, 192, (height // 5 + 1, width // 5 + 1, 3)).repeat(5, 0).repeat(5, 1)
    pixels = blotches[:height, :width] + random.randint(0, 64, (height, width, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def sign(width, height, word, ink="black", paper="white"):
    image = Image.new("RGB", (width, height), paper)
    font = ImageFont.load_default(min(height // 2, width * 5 // 4 // len(word)))
    ImageDraw.Draw(image).text((width / 2, height / 2), word, ink, font, anchor="mm")
    return image


def disc(width, height, colour):
    image = Image.new("RGB", (width, height), "white")
    x, y, radius = width // 2, height // 2, min(width, height) * 2 // 5
    ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    return image


def bars(width, height):
    image = Image.new("RGB", (width, height), "white")
    for n, (colour, share) in enumerate({"red": 0.3, "green": 0.9, "blue": 0.5}.items()):
        box = ((0.1 + 0.3 * n) * width, (1 - share) * height, (0.3 + 0.3 * n) * width, height)
        ImageDraw.Draw(image).rectangle(box, colour)
    return image


def questions():
    """Ten pictures for a real model, each with a question."""
    return {
        "word": (sign(800, 400, "OCTAVO"), "What does it say?"),
        "wide": (sign(1600, 200, "HARBOUR TOWN", "white", "navy"), "Read the text."),
        "tall": (sign(220, 1300, "EXIT", "red"), "Describe the image."),
        "tiny": (disc(12, 12, "blue"), "What colour is this?"),
        "one pixel": (Image.new("RGB", (1, 1), "yellow"), "Describe the image."),
        "sliver": (noise(900, 7), "Describe the image."),
        "disc": (disc(640, 480, "red"), "Describe the image."),
        "bars": (bars(500, 1000), "Which bar is the tallest?"),
        "large": (sign(4000, 1500, "Gate 42", "black", "orange"), "What is written here?"),
        "gradient": (Image.radial_gradient("L").resize((333, 777)).convert("RGB"), "Describe the image."),
    }


def pair():
    """Two pictures for the small models. One must shrink, and the other must grow."""
    return [noise(71, 45), noise(9, 22)]


def text_around(image):
    return f"<|im_start|>Is{image} like\n{image}\nin the main?"


def sample(logprobs):
    """Keeps a few columns of the text after the images, and of every eighth row before it."""
    return np.concatenate([logprobs[:-10:8], logprobs[-10:]])[:, ::10]


def runs(ids):
    return [[token, len(list(run))] for token, run in groupby(ids)]


def expanded(model, text, images, max_tokens=None):
    """Returns the ids of a text with a placeholder for each image, and each tile with its span."""
    vision = model.vision
    layouts = [vision.layout(*image.size, max_tokens) for image in images]
    first, *rest = text.split(vision.placeholder)
    text = first + "".join(layout.text + after for layout, after in zip(layouts, rest, strict=True))
    ids = model.tokenizer.encode(text, bos=False)
    token = model.tokenizer.added_token_id(vision.token)
    tiles = []
    stop = 0
    for image, layout in zip(images, layouts, strict=True):
        for grid, tile in zip(layout.grids, vision.tiles(image, layout), strict=True):
            tiles.append((ImageSpan(ids.index(token, stop), *grid), tile))
            stop = tiles[-1][0].stop
    return ids, tiles


def with_rows(tower, tiles, seconds=math.inf):
    """Runs the tower on each tile, so long at a time, and returns the spans with their rows."""
    spans = []
    for span, tile in tiles:
        tower.begin(tile)
        while (rows := tower.advance(seconds)) is None:
            pass
        spans.append(span._replace(rows=rows))
    return spans


def prompt_logits(model, ids, tiles, backend="numpy", ends=(), threads=2, seconds=math.inf):
    """Returns the logits of every token of a prompt, which is run in chunks with these ends."""
    capacity = one_sequence(len(ids))
    logits = []
    with closing(start_backend(backend, model.plan, capacity, threads)) as started:
        with closing(start_tower(model.vision, started)) as tower:
            spans = with_rows(tower, tiles, seconds)
        for start, end in pairwise([0, *ends, len(ids)]):
            chunk = Chunk(ids[start:end], start, range(capacity.pages), end - start, images=spans)
            logits.append(started.forward([chunk]).copy())
    return np.concatenate(logits)
