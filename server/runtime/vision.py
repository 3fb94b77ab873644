"""Sizes and starts the vision tower of a model that has one."""

from dataclasses import replace

from octavo.model.backends.tower import Tower
from octavo.model.loader import Model
from octavo.model.plan.batch import PAGE_SIZE, Capacity
from octavo.model.vision import Vision
from octavo.server.engine.tower_runner import TowerRunner
from octavo.server.errors import SettingsError
from octavo.server.images.reader import TILE_CACHE_BYTES
from octavo.server.images.row_cache import ROW_CACHE_BYTES, RowCache
from octavo.server.runtime.sizing import format_bytes, resident_weight_bytes
from octavo.server.scheduling.caches.disk import DiskCache
from octavo.server.settings import ModelSettings


def vision_bytes(vision: Vision | None, settings: ModelSettings) -> int:
    """Counts the bytes for the tower's weights and work, and for the caches of tiles and of their rows."""
    if vision is None:
        return 0
    tower = resident_weight_bytes(vision.plan, settings.backend) + vision.working_bytes
    return tower + TILE_CACHE_BYTES + ROW_CACHE_BYTES


def no_room_for_tower(vision: Vision, settings: ModelSettings, memory: int) -> SettingsError:
    """Words the refusal of a model whose text part alone would fit in `memory` bytes."""
    return SettingsError(
        f"not enough memory: {format_bytes(memory)} is available, which holds the text model but not the "
        f"{format_bytes(vision_bytes(vision, settings))} more that images take; "
        "try --no-vision, or a lower --image-max-tokens"
    )


def without_room_for_tower(text: Model, tower_bytes: int) -> Model:
    """Has a text model say, in the banner and to a request with an image, that its tower did not fit."""
    reason = f"its vision tower needs {format_bytes(tower_bytes)}, for which there is no memory"
    notes = [*text.checkpoint.notes, f"It takes no images: {reason}. Try a lower --image-max-tokens."]
    return replace(text, checkpoint=replace(text.checkpoint, notes=notes), why_no_vision=reason)


def shortest_step(vision: Vision | None) -> int:
    """Counts the prompt tokens that a step must have room for: a span that runs whole, and some text."""
    return vision.max_tokens + PAGE_SIZE if vision and vision.two_sided else 0


def tower_runner(
    tower: Tower, vision: Vision, capacity: Capacity, settings: ModelSettings, disk: DiskCache | None
) -> TowerRunner:
    cache = None if settings.no_prefix_cache else RowCache(vision.row_width, disk)
    return TowerRunner(tower, cache, lookahead=capacity.tokens)
