"""The base class of every request schema, and validation whose errors name the field at fault."""

from collections.abc import Mapping
from typing import Any, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator

from octavo.server.errors import RequestError

_MAX_LISTED_ERRORS = 1000  # listing many more, only to name the first, would stall the server


def _set_fail_fast(core_schema: Any) -> None:
    """Makes every list and dict in a core schema stop at its first invalid item.

    Otherwise pydantic reports each bad item, which takes a thousand times the list's size in memory.
    """
    if isinstance(core_schema, dict):
        if core_schema.get("type") in ("list", "dict"):
            core_schema["fail_fast"] = True
        for key, part in core_schema.items():
            if key not in ("default", "metadata"):
                _set_fail_fast(part)
    elif isinstance(core_schema, list):
        for part in core_schema:
            _set_fail_fast(part)


class RequestModel(BaseModel):
    """An object in a request's body. A field that is null counts as left out.

    A subclass's name and docstring appear in the OpenAPI document.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow", frozen=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _set_fail_fast(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        return {key: item for key, item in value.items() if item is not None}

    def as_spelt(self, spellings: Mapping[str, str]) -> Self:
        """Lets a body whose reply depends on it learn which alias set each of its fields."""
        return self


M = TypeVar("M", bound=RequestModel)
T = TypeVar("T")


def validate(schema: type[M], value: Any) -> M:
    """Builds a schema's object from parsed JSON, or raises a RequestError about the first invalid field."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        if error.error_count() > _MAX_LISTED_ERRORS:
            raise RequestError(f"The body has {error.error_count():,} invalid fields.") from None
        raise _request_error(error.errors()[0]) from None


def required(value: T | None, param: str) -> T:
    """Returns the value, or refuses a request that lacks it.

    This is for a field that only some kinds of an object need, and so is optional in the schema.
    """
    if value is None:
        raise _missing(param)
    return value


def disagreement(first: str, second: str) -> RequestError:
    """Makes the error for two fields that give one setting different values."""
    return RequestError(f"{first} and {second} disagree.", second, "invalid_value", hint="Leave one out.")


def _missing(param: str) -> RequestError:
    return RequestError(f"{param} is required.", param, "missing_required_parameter")


def _request_error(details: pydantic_core.ErrorDetails) -> RequestError:
    """Rewrites one of pydantic's errors, with the field's path in OpenAI's style: `messages[0].role`."""
    steps = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"])
    param = "".join(steps).lstrip(".")
    if details["type"] == "missing":
        return _missing(param)
    problem = details["msg"].removeprefix("Value error, ").replace("Input should", "must").rstrip(".")
    separator = " " if problem.startswith("must") else ": "
    return RequestError(f"{param or 'The body'}{separator}{problem}.", param or None, "invalid_value")
