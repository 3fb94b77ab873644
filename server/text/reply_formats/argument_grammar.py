"""Writes the grammar of one tool's arguments in Lark, from its schema and the model's way of writing them.

llguidance's own JSON grammars have one notation, and keep an object's keys in the schema's order. A model
that wrote a later key first would then lose the earlier ones. So objects and arrays are written out here,
and llguidance (`%json`) is left the constrained numbers and strings, and the rare keywords.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from llguidance import regex_to_lark

from octavo.server.errors import RequestError
from octavo.server.text.reply_formats.grammar import ANY
from octavo.server.text.reply_formats.parameters import (
    ANY_VALUE,
    COMBINERS,
    Branch,
    Parameters,
    Schema,
    literals,
    properties,
    required_keys,
    type_of,
)
from octavo.server.text.reply_formats.patterns import FREE_KEY, quoted, to_lark
from octavo.server.text.reply_formats.reply_format import Member, MemberSyntax
from octavo.server.text.string_formats import STRING_FORMATS

_MOST_UNORDERED = 64  # keys, since a rule's parameter has a bit for each
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
_RARE_KEYWORDS = {
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"),
    *("prefixItems", "uniqueItems", "contains", "not", "if"),
}

_BLANK = r"[ \t\r\n]{0,8}"
_HEX = "[0-9a-fA-F]"
# A surrogate comes only in a pair.
_UNICODE = (
    rf"u([0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_JSON_STRING = rf'/"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|{_UNICODE}))*"/'
_PYTHON_ESCAPE = rf"""\\(["'\\\/bfnrt]|x{_HEX}{{2}}|{_UNICODE})"""
_PYTHON_STRING = rf"""/"([^"\\]|{_PYTHON_ESCAPE})*"|'([^'\\]|{_PYTHON_ESCAPE})*'/"""
_INTEGER = "-?(0|[1-9][0-9]*)"
_PUNCTUATION = {
    "OPEN_OBJECT": rf"/\{{{_BLANK}/",
    "CLOSE_OBJECT": rf"/{_BLANK}\}}/",
    "EMPTY_OBJECT": rf"/\{{{_BLANK}\}}/",
    "OPEN_ARRAY": rf"/\[{_BLANK}/",
    "CLOSE_ARRAY": rf"/{_BLANK}\]/",
    "EMPTY_ARRAY": rf"/\[{_BLANK}\]/",
    "COMMA": f"/{_BLANK},{_BLANK}/",
    "COLON": f"/{_BLANK}:{_BLANK}/",
    "INTEGER": f"/{_INTEGER}/",
    "NUMBER": rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}


def argument_grammar(param: str, schema: Schema, syntax: MemberSyntax | None, *, strict: bool) -> str:
    """Writes the grammar for a schema that has been made ready for llguidance. `syntax` is None for JSON.

    With `strict`, keys keep the schema's order, and a keyword that cannot be enforced is a RequestError.
    """
    return _Writer(Parameters(param, schema), syntax, strict).write()


class _Writer:
    """Each of its methods gives a Lark expression, and defines the rules that it names."""

    def __init__(self, parameters: Parameters, syntax: MemberSyntax | None, strict: bool) -> None:
        self._parameters = parameters
        self._syntax = syntax
        self._delimiters = syntax.notation.delimiters if syntax else None
        self._strict = strict
        self._lines = [ANY, *(f"{name}: {regex}" for name, regex in _PUNCTUATION.items())]
        self._names: dict[str, str] = {}  # of the rules and lexemes, by their bodies
        self._values: dict[int, str] = {}  # the rules of schemas, by identity, since schemas may recurse
        self._pending: list[Schema] = []

    def write(self) -> str:
        parameters = self._parameters
        if (syntax := self._syntax) is None:
            start = self._value(parameters.root)
        else:
            objects = (self._arguments(schema, syntax) for schema in parameters.objects())
            start = f"({' | '.join(objects)}) {quoted(syntax.closing)}"
        for schema in self._pending:  # which grows meanwhile
            self._lines.append(f"{self._values[id(schema)]}: {self._define(schema)}")
        if not parameters.is_exact:
            self._pass_over("a $ref, allOf, anyOf or oneOf beside other constraints")
        return "\n".join([f"start: {start}", *self._lines])

    def _arguments(self, schema: Schema, syntax: MemberSyntax) -> str:
        def member(key: str, value: Any) -> str:
            options = []
            for branch in self._parameters.branches(value):
                if branch.type == "string" and syntax.bare_string:
                    options.append(self._bare_string(key, branch.schema, syntax.bare_string))
                else:
                    before, after = (to_lark([pattern], key) for pattern in syntax.member)
                    suffix = self._lexeme(after) if syntax.member.after else ""
                    options.append(f"{self._lexeme(before)} {self._branch(branch)} {suffix}")
            return self._rule(" | ".join(options))

        self._check_keywords(schema)
        separator = quoted(syntax.separator) if syntax.separator else ""
        members = self._members(schema, member, None, f"/{FREE_KEY}/", separator)
        return f"{members}{'' if required_keys(schema) else '?'}" if members else '""'

    def _bare_string(self, key: str, schema: Schema, member: Member) -> str:
        marker = member.after.strip()
        if (text := self._constrained_text(schema, to_lark([marker], key))) is None:
            # The value ends at the marker, even if the model leaves out the line break before it.
            text = f"(ANY & ~(ANY {to_lark([marker], key)} ANY)) {to_lark([member.after.lstrip()], key)}"
        else:
            text = f"{text} {to_lark([member.after], key)}"
        return f"{self._lexeme(to_lark([member.before], key))} {self._lexeme(text)}"

    def _constrained_text(self, schema: Schema, end: str) -> str | None:
        """Writes a terminal for a string that has no escapes, if the schema constrains it."""
        if (values := literals(schema)) is not None:
            return f"({' | '.join(quoted(value) for value in values if isinstance(value, str))})"
        constraints = []
        if "minLength" in schema or "maxLength" in schema:
            least, most = _bounds(schema, "minLength", "maxLength")
            constraints.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
        if isinstance(kind := schema.get("format"), str) and kind in STRING_FORMATS:
            constraints.append(f"/{STRING_FORMATS[kind]}/")
        if isinstance(pattern := schema.get("pattern"), str):
            constraints.append(f"/{regex_to_lark(_as_whole_text(pattern), 'dw')}/")
        return f"({' & '.join(constraints)} & ~(ANY {end} ANY))" if constraints else None

    def _value(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else ANY_VALUE
        if id(schema) not in self._values:
            self._values[id(schema)] = f"value_{len(self._values)}"
            self._pending.append(schema)
        return self._values[id(schema)]

    def _define(self, schema: Schema) -> str:
        if options := self._parameters.options(schema):
            return " | ".join(self._value(option) for option in options if option is not False) or '"null"'
        if not self._delimiters and any(key in schema for key in COMBINERS):
            return self._by_llguidance(schema)
        return " | ".join(map(self._branch, self._parameters.branches(schema)))

    def _branch(self, branch: Branch) -> str:
        kind, schema = branch
        if (values := literals(schema)) is not None:
            spellings = (
                each for value in values if type_of(value) == kind for each in self._spellings(value)
            )
            return self._lexeme(" | ".join(map(quoted, spellings)))
        if kind in ("object", "array"):
            if not self._delimiters and _rare_keywords(schema):
                return self._by_llguidance(schema | {"type": kind})
            self._check_keywords(schema)
            return self._object(schema) if kind == "object" else self._array(schema)
        if kind == "string":
            return self._string(schema)
        if kind in ("integer", "number"):
            bounds = {key: schema[key] for key in _NUMBER_KEYWORDS if key in schema}
            return self._by_llguidance(bounds | {"type": kind}) if bounds else kind.upper()
        words = [True, False] if kind == "boolean" else [None]
        return self._lexeme(" | ".join(quoted(each) for word in words for each in self._spellings(word)))

    def _spellings(self, value: Any) -> list[str]:
        spellings = [self._syntax.notation.write(value)] if self._syntax else []
        if not self._delimiters:
            spellings += [json.dumps(value, ensure_ascii=False), json.dumps(value)]
        if self._syntax and (
            isinstance(value, bool | None) or (isinstance(value, str) and not self._delimiters)
        ):
            spellings += [repr(value)] if str(value).isprintable() else []
        return list(dict.fromkeys(spellings))

    def _string(self, schema: Schema) -> str:
        if self._delimiters:
            opening, closing = map(quoted, self._delimiters)
            text = self._constrained_text(schema, closing) or f"(ANY & ~(ANY {closing} ANY))"
            return self._lexeme(f"{opening} {text} {closing}")
        if constraints := {key: schema[key] for key in _STRING_KEYWORDS if key in schema}:
            return self._by_llguidance(constraints | {"type": "string"})
        return self._lexeme(_PYTHON_STRING if self._syntax else _JSON_STRING)

    def _array(self, schema: Schema) -> str:
        least, most = _bounds(schema, "minItems", "maxItems")
        if most == 0 or schema.get("items") is False:
            return "EMPTY_ARRAY"
        item = self._value(schema.get("items"))
        more = (
            f"(COMMA {item}){{{max(0, least - 1)},{'' if most is None else most - 1}}}" if most != 1 else ""
        )
        return self._rule(f"OPEN_ARRAY {item} {more} CLOSE_ARRAY{'' if least else ' | EMPTY_ARRAY'}")

    def _object(self, schema: Schema) -> str:
        def member(key: str, value: Any) -> str:
            return self._rule(f"{self._lexeme(key)} COLON {self._value(value)}")

        if self._delimiters:
            members = self._members(schema, member, None, f"/{FREE_KEY}/", "COMMA")
        else:
            members = self._members(schema, member, self._spellings, self._string(ANY_VALUE), "COMMA")
        if not members:
            return "EMPTY_OBJECT"
        empty = "" if required_keys(schema) else " | EMPTY_OBJECT"
        return self._rule(f"OPEN_OBJECT {members} CLOSE_OBJECT{empty}")

    def _members(
        self,
        schema: Schema,
        member: Callable[[str, Any], str],
        spell: Callable[[str], list[str]] | None,
        any_key: str,
        separator: str,
    ) -> str:
        """Writes a rule for one or more of an object's members, each at most once. With none, it is empty.

        `member` writes one, given a terminal for its key. `spell` lists a key's spellings, unless it is bare.
        """
        required = dict.fromkeys(required_keys(schema))
        others = schema.get("additionalProperties", True)
        listed = properties(schema) | {
            key: others or True for key in required if key not in properties(schema)
        }
        listed = {key: value for key, value in listed.items() if value is not False or key in required}
        keys = {key: f"({' | '.join(map(quoted, spell(key) if spell else [key]))})" for key in listed}
        members = {key: member(keys[key], value or True) for key, value in listed.items()}
        extra = ""
        if others is not False:
            extra = member(f"({any_key} & ~({' | '.join(keys.values())}))" if keys else any_key, others)
        if not members and not extra:
            return ""
        if self._strict or len(members) > _MOST_UNORDERED:
            return self._in_order(
                [(rule, key in required) for key, rule in members.items()], extra, separator
            )
        rules = [members[key] for key in sorted(members, key=lambda key: key not in required)]
        return self._in_any_order(rules, len(required), extra, separator)

    def _in_order(self, members: list[tuple[str, bool]], extra: str, separator: str) -> str:
        """`members` are each a rule, and whether it is required. Any extra ones come last."""
        rest = self._rule(f"({separator} {extra})*") if extra else ""
        first = f"{extra} {rest}" if extra else ""
        for member, is_required in reversed(members):
            first = self._rule(f"{member} {rest}" + (f" | {first}" if first and not is_required else ""))
            rest = self._rule(f"({separator} {member}){'' if is_required else '?'} {rest}")
        return self._rule(first)

    def _in_any_order(self, members: list[str], num_required: int, extra: str, separator: str) -> str:
        """The required members come first. A rule's parameter has a bit for each that has been written."""
        rest = f"rest_{len(self._lines)}"
        firsts = [f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(members)]
        rests = [f'"" %if is_ones([0:{num_required}])' if num_required else '""']
        rests += [
            f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members)
        ]
        if not members:
            return self._rule(f"{extra} ({separator} {extra})*")
        if extra:
            firsts.append(f"{extra} {rest}::0x0")
            rests.append(f"{separator} {extra} {rest}::_")
        self._lines.append(f"{rest}::_ : " + "\n    | ".join(rests))
        return self._rule(" | ".join(firsts))

    def _by_llguidance(self, schema: Schema) -> str:
        root = self._parameters.root
        text = json.dumps(schema | {"x-guidance": root["x-guidance"]}, ensure_ascii=False)
        if '"$ref": "#' in text:  # it takes along all that it may refer to
            whole = {"allOf": [schema], "$defs": {"root": root}, "x-guidance": root["x-guidance"]}
            text = json.dumps(whole, ensure_ascii=False).replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self._rule(f"%json {text}")

    def _check_keywords(self, schema: Schema) -> None:
        for keyword in _rare_keywords(schema):
            self._pass_over(keyword)

    def _pass_over(self, what: str) -> None:
        if self._strict:
            _refuse(self._parameters.param, what)

    def _rule(self, body: str) -> str:
        return self._named("rule", body)

    def _lexeme(self, body: str) -> str:
        return self._named("LEXEME", body)

    def _named(self, prefix: str, body: str) -> str:
        if (key := f"{prefix} {body}") not in self._names:
            self._names[key] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{self._names[key]}: {body}")
        return self._names[key]


def _rare_keywords(schema: Schema) -> list[str]:
    return [
        key for key in schema if key in _RARE_KEYWORDS or (key == "items" and isinstance(schema[key], list))
    ]


def _bounds(schema: Schema, least_keyword: str, most_keyword: str) -> tuple[int, int | None]:
    least, most = (
        int(value) if isinstance(value := schema.get(key), int | float) and value >= 0 else None
        for key in (least_keyword, most_keyword)
    )
    return least or 0, None if most is None else max(most, least or 0)


def _as_whole_text(pattern: str) -> str:
    """Rewrites a schema's pattern, which may match any part of a string, to match all of it."""
    tokens = re.findall(r"\\.|\[(?:\\.|[^\]])*\]|.", pattern, re.DOTALL)
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return "|".join(
        ("" if each[:1] == ["^"] else "(?s:.*)")
        + "".join(token for token in each if token not in ("^", "$"))
        + ("" if each[-1:] == ["$"] else "(?s:.*)")
        for each in alternatives
    )


def _refuse(param: str, what: str) -> NoReturn:
    fault = f"{param} cannot be enforced in this model's tool syntax: it has {what}."
    raise RequestError(fault, param, hint="Simplify it, or leave out strict.")
