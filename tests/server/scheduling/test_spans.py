"""Prompts with images, in the simulation, whose slots hold a digest of the images too."""

import random

import numpy as np
import pytest

from octavo.model.plan.images import ImageSpan
from tests.support.simulation import Simulation, Store


class WithImages(Simulation):
    """A step's tower gives rows to some of the prompts that want them."""

    def __init__(self, rng, *arguments, **limits):
        super().__init__(*arguments, **limits)
        self.rng = rng
        self.tiles_read = 0

    def ask(self, *parts, new_tokens=1):
        """A part is a list of tokens, or an image's digest with its count of tokens."""
        prompt, spans, digests = [], [], []
        for part in parts:
            if isinstance(part, tuple):
                digests.append(part[0])
                spans.append(ImageSpan(len(prompt), 1, part[1]))
                part = [9] * part[1]
            prompt += part
        sequence = self.add(prompt, new_tokens)
        sequence.set_spans(spans, digests)
        pairs = zip(spans, digests, strict=True)
        self.images[sequence] = {at: digest for span, digest in pairs for at in range(span.start, span.stop)}
        return sequence

    def step(self, seconds=0.001):
        for sequence in self.scheduler.tower_work()[0]:
            if (number := sequence.first_span_without_rows()) is not None and self.rng.random() < 0.5:
                sequence.give_rows(np.zeros((sequence.spans[number].width, 1), np.float32))
                self.tiles_read += 1
        return super().step(seconds)

    def _forward(self, step):
        super()._forward(step)
        for sequence, chunk, _ in step:
            end = chunk.start + len(chunk.tokens)
            assert not (self.whole_spans and any(span.start < end < span.stop for span in sequence.spans))
            assert all(span.rows is None for span in sequence.spans if span.stop <= chunk.start)


@pytest.mark.parametrize("seed", range(24))
def test_every_prompt_ends_and_reads_only_its_own_images(seed):
    rng = random.Random(seed)
    kinds = rng.choice([{}, {"window": 24}, {"state_bytes": 2}])
    store = Store(rng) if seed % 3 == 0 else None
    limits = {"pages": 40, "tokens": 60, "sequences": 4, "context": 200, "whole_spans": seed % 2 == 0}
    simulation = WithImages(rng, seed % 8 != 7, store, **limits, **kinds)
    simulation.guess = lambda position: [position % 3, 1]
    parts = [(b"a", 40), (b"b", 40), (b"c", 5), (b"d", 5), [9] * 5, [1] * 16, [2, 3, 4]]
    for _ in range(25):
        simulation.ask(*rng.choices(parts, k=rng.randint(1, 4)), new_tokens=rng.randint(1, 30))
        for _ in range(rng.randrange(4)):
            simulation.step(rng.choice([0.001, 1]))
    simulation.finish()
    assert simulation.tiles_read


@pytest.mark.parametrize("kinds", [{}, {"window": 24}, {"state_bytes": 2}])
def test_another_question_resumes_on_the_images_last_page(kinds):
    simulation = WithImages(random.Random(0), pages=200, **kinds)
    sequences = []
    for last_tile, question in [(b"c", [2] * 60), (b"c", [3] * 60), (b"d", [2] * 60)]:
        sequences.append(simulation.ask([1] * 5, (b"a", 32), (b"b", 32), (last_tile, 32), question))
        simulation.finish()
    assert [sequence.cached_tokens for sequence in sequences[:2]] == [0, 96]
    assert sequences[2].cached_tokens <= 64


def test_prompts_that_come_together_read_an_image_once():
    simulation = WithImages(random.Random(0))
    for _ in range(4):
        simulation.ask((b"a", 32), (b"b", 32), [1] * 3)
    simulation.finish()
    assert simulation.tiles_read == 2


def test_the_tower_gets_a_short_slice_while_a_stream_waits():
    simulation = WithImages(random.Random(0))
    simulation.rng.random = lambda: 1  # the tower never finishes
    simulation.ask([1] * 20, (b"a", 32))
    simulation.step(seconds=0.7)
    assert simulation.scheduler.tower_work()[1] == 0.7
    stream = simulation.add([2], new_tokens=9)
    assert [simulation.step(seconds=0.7) for _ in range(3)] == [{stream: 1}] * 3
    assert simulation.scheduler.tower_work()[1] == 0.1
