"""What a request says about how to generate, with each field's range."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator


def _whole(value: Any) -> Any:
    """Some languages have no integers, and write 5 as 5.0."""
    is_whole = isinstance(value, np.integer) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else list(value) if isinstance(value, tuple) else value


Integer = Annotated[int, BeforeValidator(_whole)]
Salt = Annotated[str, Field(max_length=1024)]
if TYPE_CHECKING:
    Stops = Sequence[str]  # so that a caller may pass one string
else:
    Stops = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]


class SamplingParams(BaseModel):
    """A field that is not given takes the model's own default, if it has one."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid", frozen=True)

    n: Integer = Field(default=1, ge=1, description="Choices for each prompt.")
    max_tokens: Integer | None = Field(default=None, ge=0, description="By default, the rest of the context.")
    temperature: float = Field(default=1.0, ge=0, description="0 always takes the likeliest token.")
    top_k: Integer = Field(
        default=0, ge=-1, description="Keep this many of the likeliest tokens. 0 or -1 keeps all."
    )
    top_p: float = Field(
        default=1.0, ge=0, le=1, description="Keep the likeliest tokens that add up to this."
    )
    min_p: float = Field(
        default=0.0, ge=0, le=1, description="Keep tokens at least this share as likely as the best."
    )
    typical_p: float = Field(
        default=1.0, gt=0, le=1, description="Keep the most typical tokens that add up to this."
    )
    presence_penalty: float = Field(
        default=0.0, ge=-2, le=2, description="Off the logit of a token in the reply."
    )
    frequency_penalty: float = Field(
        default=0.0, ge=-2, le=2, description="The same, for each time that it is there."
    )
    repetition_penalty: float = Field(
        default=1.0, ge=0.01, le=100, description="Divides the logit of a token in the prompt or the reply."
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, description="By token id."
    )
    seed: Integer | None = Field(default=None, description="Makes the choices repeat.")
    stop: Stops = Field(default=[], description="Texts that end the reply, and are left out of it.")
    stop_token_ids: Annotated[list[Integer], BeforeValidator(_listed)] = Field(
        default=[], max_length=1024, description="Tokens that do the same."
    )
    min_tokens: Integer = Field(
        default=0, ge=0, description="Nothing stops the reply before it has this many."
    )
    ignore_eos: bool = Field(default=False, description="Go on past the model's end tokens.")
    cache_salt: Salt = Field(
        default="", description="Requests share cached prefixes only if their salts are equal."
    )

    @cached_property
    def bias_arrays(self) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """`logit_bias` as tokens and values, made once for all the choices of a request."""
        return np.array(list(self.logit_bias), np.intp), np.array(list(self.logit_bias.values()), np.float32)

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _number_the_keys(cls, bias: Any) -> Any:
        if not isinstance(bias, dict):
            return bias
        if not all(str(token).isdecimal() for token in bias):
            raise ValueError('keys must be token ids, as in {"42": -100}')
        return {int(token): value for token, value in bias.items() if value is not None}
