"""Loads and sizes the model of `--draft-model`, and checks that it can draft for the served one."""

from dataclasses import replace
from typing import NamedTuple

from octavo.model.loader import Model, load_model
from octavo.model.plan.batch import Capacity
from octavo.server.errors import SettingsError
from octavo.server.runtime.kv_type import wanted_kv_type
from octavo.server.runtime.sizing import cache_bytes, plan_capacity, resident_weight_bytes
from octavo.server.scheduling.scheduler import MOST_DRAFTING
from octavo.server.settings import EngineSettings


class DraftConfig(NamedTuple):
    model: Model
    capacity: Capacity
    memory: int  # bytes, for its weights and caches


def prepare_draft(
    name: str, served: Model, settings: EngineSettings, memory: int, *, downloads: bool = True
) -> DraftConfig:
    """Gives the draft model's caches a small part of the `memory` that both models have."""
    model = load_model(name, "auto", kv_type=wanted_kv_type(settings), downloads=downloads)
    if not (model.plan.generates and served.plan.generates):
        raise SettingsError("--draft-model needs two models that make text")
    _check_vocabulary(model, served)
    context = min(settings.max_model_len or served.plan.context_length, model.plan.context_length)
    model = model.limited_to(context)
    plan = replace(model.plan, context_length=context)
    weight_bytes = resident_weight_bytes(plan, settings.backend)
    free_bytes = memory - weight_bytes - resident_weight_bytes(served.plan, settings.backend)
    own_settings = replace(settings, max_model_len=None, kv_cache_tokens=None, max_num_seqs=MOST_DRAFTING)
    capacity = plan_capacity(plan, own_settings, min(memory, weight_bytes + max(free_bytes // 4, 1 << 24)))
    return DraftConfig(model, capacity, weight_bytes + cache_bytes(plan, capacity))


def _check_vocabulary(draft: Model, served: Model) -> None:
    """Padding and the names of control tokens may differ, as they do between the sizes of one family."""
    controls = draft.tokenizer.control_tokens & served.tokenizer.control_tokens
    pairs = zip(draft.tokenizer.token_bytes, served.tokenizer.token_bytes, strict=False)
    for token, (own, wanted) in enumerate(pairs):
        if own and wanted and own != wanted and token not in controls:
            fault = f"--draft-model needs the served model's vocabulary, but token {token} differs:"
            spellings = (repr(piece.decode(errors="replace")) for piece in (own, wanted))
            raise SettingsError(fault, " against ".join(spellings))
