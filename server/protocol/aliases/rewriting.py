"""Applies the table of aliases to a body, and refuses two spellings that disagree."""

from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from octavo.server.errors import RequestError
from octavo.server.protocol.aliases.legacy_functions import with_tool_calls
from octavo.server.protocol.aliases.spellings import Spellings
from octavo.server.protocol.aliases.table import (
    ALIASES,
    CONTINUATION_FLAGS,
    NO_LIMIT,
    POOLING_ALIASES,
    SAME_SETTING,
    THINKING_SWITCH,
    VALUE_ALIASES,
    WRAPPERS,
    Fields,
)
from octavo.server.protocol.validation import RequestModel, disagreement, validate

M = TypeVar("M", bound=RequestModel)

_LONGEST_CONTEXT = 1 << 24
_MAX_WRAPPED_FIELDS = 1000
_MAX_NAME_CHARACTERS = 80
_OBJECTS = frozenset(name.partition(".")[0] for name in ALIASES if "." in name)


class _Setting(NamedTuple):
    """What an alias asks for."""

    path: str
    value: Any
    spelling: str
    is_neutral: bool = False


def validate_body(schema: type[M], body: Any) -> tuple[M, Spellings]:
    """Validates a whole body, in any spelling. Later errors about it go through the spellings too."""
    if not isinstance(body, dict):
        return validate(schema, body), Spellings()
    rewriter = _Rewriter(schema, body)
    rewriter.rewrite()
    try:
        validated = validate(schema, rewriter.body)
    except RequestError as error:
        rewriter.spellings.respell(error)
        raise
    return validated.as_spelt(rewriter.spellings), rewriter.spellings


class _Rewriter:
    """Moves each alias that the schema can take into its field. The others stay, to be refused or ignored."""

    def __init__(self, schema: type[RequestModel], body: dict[str, Any]) -> None:
        self._schema = schema
        self.body = dict(body)
        self.spellings = Spellings()

    def rewrite(self) -> None:
        for wrapper in WRAPPERS:
            self._unwrap(wrapper)
        settings = self._take_continuation()
        # In a request for embeddings, a name such as `format` means something else.
        names = POOLING_ALIASES.keys() if _has(self._schema, "truncate") else ALIASES.keys() | _OBJECTS
        for name in [name for name in self.body if name in names]:
            settings += self._take_alias(name)
        for setting in sorted(settings, key=lambda each: each.is_neutral):
            self._set(setting)
        self._check_thinking_switch()
        self._replace_values()
        if "tools" in self._schema.model_fields and isinstance(self.body.get("messages"), list):
            self.body["messages"] = with_tool_calls(self.body["messages"], self.spellings)

    def _unwrap(self, wrapper: str) -> None:
        fields = self.body.get(wrapper)
        if not isinstance(fields, dict) or _has(self._schema, wrapper):
            return
        if len(fields) > _MAX_WRAPPED_FIELDS:
            raise RequestError(f"{wrapper} may have at most {_MAX_WRAPPED_FIELDS:,} fields.", wrapper)
        del self.body[wrapper]
        for name, value in fields.items():
            if value is not None and "." not in name:
                self._set(_Setting(name, value, f"{wrapper}.{name[:_MAX_NAME_CHARACTERS]}"))

    def _take_continuation(self) -> list[_Setting]:
        settings = []
        for name in ("messages", "input") if _has(self._schema, "continue_final_message") else ():
            match self.body.get(name):
                case [*earlier, dict(last)]:
                    flags = [flag for flag in CONTINUATION_FLAGS if last.get(flag) is True]
                    self.body[name] = [*earlier, last | dict.fromkeys(flags)]
                    for flag in flags:
                        settings.append(
                            _Setting("continue_final_message", True, f"{name}[{len(earlier)}].{flag}")
                        )
        return settings

    def _take_alias(self, name: str) -> list[_Setting]:
        value = self.body[name]
        if name in _OBJECTS and isinstance(value, dict):
            return self._take_object(name, value)
        if value is None or _has(self._schema, name):
            return []
        settings = self._settings(name, value, self._spelling(name))
        if settings is not None:
            del self.body[name]
        return settings or []

    def _take_object(self, name: str, fields: dict[str, Any]) -> list[_Setting]:
        """Takes the aliases within an object such as `thinking`: all of them, or none."""
        settings = []
        others = {}
        for key, value in fields.items():
            path = f"{name}.{key}"
            if value is None or path not in ALIASES or _has(self._schema, path):
                others[key] = value
            elif (found := self._settings(path, value, f"{self._spelling(name)}.{key}")) is not None:
                settings += found
            else:
                return []
        if _has(self._schema, name):
            self.body[name] = others
        else:  # under their whole paths, the others are refused or ignored as any unknown field is
            del self.body[name]
            self.body |= {f"{name}.{key}": value for key, value in others.items()}
        return settings

    def _settings(self, name: str, value: Any, spelling: str) -> list[_Setting] | None:
        try:
            fields = _own_fields(self._schema, name, value)
        except ValueError as error:
            raise RequestError(f"{spelling} {error}.", spelling, "invalid_value") from None
        if fields is None:
            return None
        is_neutral = value in ALIASES[name].neutral_values
        return [_Setting(path, each, spelling, is_neutral) for path, each in fields.items()]

    def _set(self, setting: _Setting) -> None:
        others = [path for path in SAME_SETTING.get(setting.path, ()) if _has(self._schema, path)]
        for path in (*others, setting.path):
            if (value := _get(self.body, path)) is None:
                continue
            if setting.is_neutral or _agree(value, setting.value):
                return
            raise disagreement(self._spelling(path), setting.spelling)
        name, _, key = setting.path.partition(".")
        parent = self.body.get(name)
        if not key:
            self.body[name] = setting.value
        elif isinstance(parent, dict | None):  # or else validation refuses it
            self.body[name] = (parent or {}) | {key: setting.value}
        self.spellings[setting.path] = setting.spelling

    def _check_thinking_switch(self) -> None:
        """Refuses an alias that turns reasoning on beside an effort that turns it off."""
        if THINKING_SWITCH in self.spellings and _get(self.body, THINKING_SWITCH):
            for path in ("reasoning_effort", "reasoning.effort"):
                if _get(self.body, path) == "none":
                    raise disagreement(self._spelling(path), self._spelling(THINKING_SWITCH))

    def _replace_values(self) -> None:
        for name, foreign, own in VALUE_ALIASES:
            field = self._schema.model_fields.get(name)
            if field is None or self.body.get(name) != foreign:
                continue
            if own is NO_LIMIT:
                self.body[name] = None if field.default is None else _LONGEST_CONTEXT
            else:
                self.body[name] = own

    def _spelling(self, path: str) -> str:
        return self.spellings.get(path, path[:_MAX_NAME_CHARACTERS])


def _own_fields(
    schema: type[BaseModel], path: str, value: Any, passed: tuple[str, ...] = ()
) -> Fields | None:
    """Follows aliases until it has only the schema's fields. Returns None if they lead to none."""
    if _has(schema, path):
        return {path: value}
    if path not in ALIASES or path in passed:
        return None
    for meaning in filter(None, (ALIASES[path].meaning, ALIASES[path].otherwise)):
        targets = {meaning: value} if isinstance(meaning, str) else meaning(value)
        found = [_own_fields(schema, target, each, (*passed, path)) for target, each in targets.items()]
        if None not in found:
            return {name: each for fields in found for name, each in (fields or {}).items()}
    return None


def _has(schema: type[BaseModel], path: str) -> bool:
    """Says whether a body may have this path. Whatever is within a dict or a union counts."""
    name, _, rest = path.partition(".")
    field = next((each for key, each in schema.model_fields.items() if name == (each.alias or key)), None)
    if field is None:
        return False
    inner = field.annotation
    return _has(inner, rest) if rest and isinstance(inner, type) and issubclass(inner, BaseModel) else True


def _get(body: Any, path: str) -> Any:
    for key in path.split("."):
        body = body.get(key) if isinstance(body, dict) else None
    return body


def _agree(one: Any, other: Any) -> bool:
    """Compares two values, of which one may be a single stop string and the other a list."""
    return one in (other, [other]) or [one] == other
