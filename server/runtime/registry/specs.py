"""Turns one set of flags into the settings of each of a server's models."""

from collections.abc import Sequence
from dataclasses import fields, replace

from octavo.model.loader import Model
from octavo.server.errors import SettingsError
from octavo.server.settings import ANY_NAME, OF_ONE_MODEL, EngineSettings, ModelSpec, flag_name


def model_specs(sources: Sequence[str], settings: EngineSettings, names: Sequence[str]) -> list[ModelSpec]:
    """Gives the names, and the settings that describe one model, to the first. All have the others."""
    common = common_settings(settings)
    if not sources:
        given = [name for name in OF_ONE_MODEL if getattr(settings, name) != getattr(common, name)]
        if given or names:
            flag = flag_name(given[0] if given else "served_model_name")
            raise SettingsError(f"{flag} is for the first MODEL, but there is none")
        return []
    any_name = (ANY_NAME,) if ANY_NAME in names else ()
    others = [ModelSpec(source, common, any_name) for source in sources[1:]]
    return [ModelSpec(sources[0], settings, tuple(names)), *others]


def common_settings(settings: EngineSettings) -> EngineSettings:
    """Leaves out the settings that describe one model."""
    defaults = {each.name: each.default for each in fields(settings) if each.name in OF_ONE_MODEL}
    return replace(settings, **defaults)  # type: ignore[arg-type]


def fitted_settings(model: Model, own: EngineSettings, common: EngineSettings) -> EngineSettings:
    """Fits to one model the settings that were given for all, and that it would refuse if it were alone."""
    if own.max_model_len and own.max_model_len == common.max_model_len:
        own = replace(own, max_model_len=min(own.max_model_len, model.plan.context_length))
    if own.kv_cache_dir == common.kv_cache_dir and not model.plan.causal:
        own = replace(own, kv_cache_dir=None)
    return own
