"""Rewrites error messages for the callers of the Python API."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from octavo.model.errors import ModelError
from octavo.server.errors import RequestError, SettingsError

_HINT_REPLACEMENTS = {"/v1/completions": "generate()", "/v1/embeddings": "embed()", "start with ": "pass "}
_FLAG = re.compile(r"(?<![^ ,])--([a-z-]+)")


@contextmanager
def in_python_terms() -> Iterator[None]:
    """Makes an error that names a flag or a route name the keyword argument or the method instead."""
    try:
        yield
    except ModelError as error:
        error.args = ModelError(error.source, _flags_to_keywords(error.cause)).args
        raise
    except SettingsError as error:
        error.args = SettingsError(_flags_to_keywords(error.fault), error.given).args
        raise
    except RequestError as error:
        error.hint = _flags_to_keywords(error.hint)
        for old, new in _HINT_REPLACEMENTS.items():
            error.hint = error.hint.replace(old, new)
        error.args = (error.message,)
        raise


@contextmanager
def error_prefix(prefix: str) -> Iterator[None]:
    """Starts a RequestError's message with `prefix`, which says which item of a batch it is about."""
    try:
        yield
    except RequestError as error:
        message = prefix + error.fault
        raise RequestError(message, error.param, error.code, error.status, hint=error.hint) from None


def _flags_to_keywords(message: str) -> str:
    return _FLAG.sub(lambda flag: flag[1].replace("-", "_"), message)
