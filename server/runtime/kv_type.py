"""The half of `--kv-cache-dtype auto` that depends on the machine. `load_model` judges the model."""

from typing import Literal

from octavo.model.loader import is_int8_faster
from octavo.model.plan.kv_types import KvType
from octavo.server.settings import EngineSettings


def wanted_kv_type(settings: EngineSettings) -> KvType | Literal["auto"]:
    if settings.kv_cache_dtype == "auto" and not is_int8_faster(settings.backend, settings.instruction_set):
        return "f16"
    return settings.kv_cache_dtype
