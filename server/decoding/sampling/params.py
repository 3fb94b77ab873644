"""The sampling parameters of a request, with each one's range and default."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator


def _integral_to_int(value: Any) -> Any:
    """Accepts NumPy's integers, and 5.0 for 5, which is how a language with no integers may write it."""
    is_integral = isinstance(value, np.integer) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_integral else value


def _to_list(value: Any) -> Any:
    """Accepts one string, or a tuple, for a list."""
    if isinstance(value, str):
        return [value]
    return list(value) if isinstance(value, tuple) else value


Integer = Annotated[int, BeforeValidator(_integral_to_int)]
Salt = Annotated[str, Field(max_length=1024)]
if TYPE_CHECKING:
    Stops = Sequence[str]  # so that a caller may pass one string
else:
    Stops = Annotated[list[str], BeforeValidator(_to_list, json_schema_input_type=str | list[str])]


class SamplingParams(BaseModel):
    """Says how to sample a reply, and when to stop it.

    A field that is not given takes the model's own default, if it has one.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid", frozen=True)

    n: Integer = Field(default=1, ge=1, description="Choices for each prompt.")
    max_tokens: Integer | None = Field(
        default=None, ge=0, description="The most tokens in a reply. By default, the rest of the context."
    )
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
        default=0.0, ge=-2, le=2, description="Subtracted from the logit of each token that is in the reply."
    )
    frequency_penalty: float = Field(
        default=0.0,
        ge=-2,
        le=2,
        description="Subtracted from a token's logit for each time that it is in the reply.",
    )
    repetition_penalty: float = Field(
        default=1.0, ge=0.01, le=100, description="Divides the logit of a token in the prompt or the reply."
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, description="Added to the logits of these token ids."
    )
    seed: Integer | None = Field(default=None, description="Makes sampling reproducible.")
    stop: Stops = Field(default=[], description="Texts that end the reply, and are left out of it.")
    stop_token_ids: Annotated[list[Integer], BeforeValidator(_to_list)] = Field(
        default=[], max_length=1024, description="Tokens that end the reply, and are left out of it."
    )
    min_tokens: Integer = Field(
        default=0, ge=0, description="Nothing stops the reply before it has this many tokens."
    )
    ignore_eos: bool = Field(default=False, description="Go on past the model's end tokens.")
    cache_salt: Salt = Field(
        default="", description="Requests share cached prefixes only if their salts are equal."
    )

    @cached_property
    def bias_arrays(self) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """`logit_bias` as tokens and values, made once for all the choices of a request."""
        tokens = np.array(list(self.logit_bias), np.intp)
        biases = np.array(list(self.logit_bias.values()), np.float32)
        return tokens, biases

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _parse_token_ids(cls, bias: Any) -> Any:
        """Turns the keys, which JSON has as strings, into token ids."""
        if not isinstance(bias, dict):
            return bias
        if not all(str(token).isdecimal() for token in bias):
            raise ValueError('keys must be token ids, as in {"42": -100}')
        return {int(token): value for token, value in bias.items() if value is not None}
