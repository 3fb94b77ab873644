"""Keeps a back end or a sharding from ignoring an op's option. An option is a field that has a default."""

from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields

from octavo.model.errors import ModelError
from octavo.model.plan.ops import Op


def refuse_other_options(who: str, op: Op, honoured: Mapping[type[Op], Collection[str]]) -> None:
    """Raises ModelError if the op uses an option that is not listed for its class. `who` is the flag."""
    for field in fields(op):
        is_used = field.default is not MISSING and getattr(op, field.name) != field.default
        if is_used and field.name not in honoured.get(type(op), ()):
            cause = f"unsupported option {field.name} of op {type(op).__name__}, which this model needs"
            raise ModelError(who, cause)
