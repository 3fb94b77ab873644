"""Checks a request's sampling parameters against the limits, and fills in the model's defaults."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from octavo.model.errors import ModelError
from octavo.model.loader import Model
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.errors import RequestError, SettingsError
from octavo.server.runtime.prompts import PromptEncoder
from octavo.server.settings import SAMPLING_DEFAULTS, EngineSettings

_BAN = -100.0  # the lowest logit_bias


class ParamsResolver:
    def __init__(self, model: Model, prompts: PromptEncoder, limits: EngineSettings) -> None:
        self._defaults = _sampling_defaults(model)
        self._end_tokens = model.tokenizer.end_tokens
        self._vocab_size = model.plan.vocab_size
        # A few models list tokens that they must not write, as Gemma 4 12B does its image and audio markers.
        suppressed = model.checkpoint.sampling_defaults.items("suppress_tokens", int, [])
        self._bans = {token: _BAN for token in suppressed if 0 <= token < self._vocab_size}
        self._prompts = prompts
        self._limits = limits

    def resolve(self, params: SamplingParams) -> SamplingParams:
        """Returns the parameters that the engine uses. Raises RequestError."""
        check_count(params.n, self._limits.max_n, "n", "choices", "--max-n")
        check_count(len(params.stop), self._limits.max_stops, "stop", "strings", "--max-stops")
        longest = max(map(len, params.stop), default=0)
        check_count(longest, self._limits.max_stop_chars, "stop", "characters in one", "--max-stop-chars")
        self._prompts.check_ids(list(params.logit_bias), "logit_bias")
        self._prompts.check_ids(params.stop_token_ids, "stop_token_ids")
        if params.max_tokens is not None and params.min_tokens > params.max_tokens:
            raise RequestError(f"min_tokens may be at most max_tokens, {params.max_tokens}.", "min_tokens")
        if params.min_tokens and len({*params.stop_token_ids, *self._end_tokens}) == self._vocab_size:
            raise RequestError("min_tokens cannot be met if stop_token_ids has every token.", "min_tokens")
        unstated = {
            name: value for name, value in self._defaults.items() if name not in params.model_fields_set
        }
        return params.model_copy(update=unstated | {"logit_bias": self._bans | params.logit_bias})


def check_count(count: int, most: int, param: str, things: str, flag: str) -> None:
    if count > most:
        hint = f"The server's {flag} sets that."
        raise RequestError(f"{param}: a request may have at most {most} {things}.", param, hint=hint)


def _sampling_defaults(model: Model) -> dict[str, Any]:
    stated = model.checkpoint.sampling_defaults
    try:
        defaults = SamplingParams(**{k: stated.values[k] for k in SamplingParams.model_fields if k in stated})
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(stated.source, f"damaged: {fault['loc'][0]}: {fault['msg']}") from None
    return defaults.model_dump(exclude_unset=True)


def parse_sampling_defaults(text: str, spelling: str = "--sampling-defaults") -> dict[str, Any]:
    """Reads the JSON object of --sampling-defaults, or raises a SettingsError that calls it `spelling`."""
    try:
        values = SamplingParams.model_validate_json(text).model_dump(exclude_unset=True)
    except ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise SettingsError(f"{spelling} must be a JSON object, not", repr(text[:60])) from None
        if fault["loc"][0] in SAMPLING_DEFAULTS:
            raise SettingsError(f"{spelling} is not valid: {fault['loc'][0]}: {fault['msg']}") from None
        values = {str(fault["loc"][0]): None}
    if unknown := values.keys() - set(SAMPLING_DEFAULTS):
        raise SettingsError(
            f"{spelling} may have {', '.join(SAMPLING_DEFAULTS)}, but not", repr(min(unknown))
        )
    return values


def with_sampling_defaults(model: Model, settings: EngineSettings) -> Model:
    """Puts the server's sampling defaults over the model's own."""
    if settings.sampling_defaults is None:
        return model
    defaults = model.checkpoint.sampling_defaults.updated(parse_sampling_defaults(settings.sampling_defaults))
    return replace(model, checkpoint=replace(model.checkpoint, sampling_defaults=defaults))
