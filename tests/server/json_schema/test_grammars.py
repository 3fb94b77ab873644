"""The grammars of schemas, as content and in each kind of tool syntax, against the jsonschema library."""

import json
import random

import jsonschema
import pytest

from octavo.server.decoding.grammar.rules import json_rule
from octavo.server.errors import RequestError
from octavo.server.json_schema.reading import read_arguments
from octavo.server.json_schema.validation import find_mismatch
from octavo.server.runtime.schema_rules import arguments_rule, content_rule
from octavo.server.text.reply_formats.call_parser import _MemberArguments
from octavo.server.text.reply_formats.known import KNOWN_FORMATS
from octavo.server.text.reply_formats.parameters import argument_types
from tests.support.walks import ByteGrammar

SYNTAXES = {name: KNOWN_FORMATS[name].format.tools for name in ("hermes", "qwen3-coder", "lfm2", "gemma4")}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
INTEGER = {"type": "integer"}
STRING = {"type": "string"}
# So that a walk through an open object comes upon the keys that it needs.
KEY_ENDS = [key + end for key in ("a", "b", "y") for end in '">=:']


def an_object(required="", **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def tagged(kind, **properties):
    return an_object("k", k={"const": kind}, **properties)


def optional(schema):
    return {"anyOf": [schema, {"type": "null"}]}


# Each is a schema that can be enforced in full, and values of it whose keys are in its order.
SCHEMAS = {
    "scalars": (
        an_object(
            "a", a=STRING, b={"type": "number", "exclusiveMinimum": 0, "maximum": 1}, c={"type": "boolean"}
        ),
        [{"a": 'it\'s "<b>"\n\\ é', "b": 0.25, "c": True}, {"a": "7"}],
    ),
    "constrained strings or null": (
        an_object(
            a=optional(STRING | {"minLength": 6}), b=optional(STRING | {"pattern": "@", "maxLength": 3000})
        ),
        [{"a": None, "b": None}, {"a": "<b></b>", "b": "</param@"}],
    ),
    "a string or a list": (
        an_object("a", a={"type": ["string", "array"], "maxLength": 3, "items": INTEGER}),
        [{"a": [1, 2, 3]}, {"a": "abc"}],
    ),
    "literals": (
        an_object(
            a={"enum": ["é/", 2**60 + 1, None, [1, {"b": True}]]},
            b={"enum": [1, 5, "x"], "type": "integer", "minimum": 2},
        ),
        [{"a": 2**60 + 1, "b": 5}, {"a": [1, {"b": True}]}, {"a": "é/"}],
    ),
    "arrays": (
        an_object(
            a={
                "type": "array",
                "prefixItems": [INTEGER, STRING],
                "items": {"type": "null"},
                "minItems": 1,
                "maxItems": 3,
            },
            b={"type": "array", "items": False},
        ),
        [{"a": [1], "b": []}, {"a": [1, "x", None]}],
    ),
    "allOf": (
        {
            "allOf": [{"$ref": "#/$defs/base"}],
            **an_object("b", b=INTEGER | {"multipleOf": 2}, c=STRING),
            "additionalProperties": INTEGER,
            "$defs": {"base": an_object("a", a=INTEGER, b={"multipleOf": 3, "maximum": 99})},
        },
        [{"a": 1, "b": 6, "c": "x", "z": 2}],
    ),
    "a tagged union": (
        an_object("a", a={"oneOf": [tagged("x", n=INTEGER), tagged("y", n=STRING), {"type": "null"}]}),
        [{"a": {"k": "x", "n": 1}}, {"a": {"k": "y", "n": "1"}}, {"a": None}],
    ),
    "a union at the top": (
        an_object(a=INTEGER, b=STRING) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"a": 1, "b": "x"}],
    ),
    "recursion": (
        an_object("a", a=INTEGER, b={"$ref": "#"}, c={"$ref": "#/$defs/endless"})
        | {"$defs": {"endless": an_object("d", d={"$ref": "#/$defs/endless"})}},
        [{"a": 1, "b": {"a": 2, "b": {"a": 3}}}],
    ),
    "patternProperties": (
        an_object(xa={"maximum": 5})
        | {
            "patternProperties": {"^x": INTEGER, "y$": {"type": "number", "minimum": 3}},
            "additionalProperties": False,
        },
        [{"xa": 1, "xy": 4, "y": 3.5}],
    ),
    "other keys that are strings": (
        an_object(a=INTEGER) | {"additionalProperties": STRING},
        [{"a": 1, "b": "2"}],
    ),
    "propertyNames": (
        {
            "type": "object",
            "propertyNames": {"pattern": "^[a-c]+$", "maxLength": 2},
            "additionalProperties": INTEGER,
        },
        [{"ab": 1, "c": 2}],
    ),
    "counted keys": (
        an_object("c", **dict.fromkeys("abcde", INTEGER))
        | {"minProperties": 2, "maxProperties": 3, "additionalProperties": False},
        [{"a": 1, "c": 1}, {"b": 1, "c": 1, "e": 1}],
    ),
    "draft 4": (
        DRAFT_4
        | an_object(
            "ab",
            a=INTEGER | {"minimum": 0, "exclusiveMinimum": True, "maximum": 1},
            b={"type": "array", "items": [{"$ref": "#word"}], "additionalItems": False},
            c={"$ref": "http://example.com/a.json#/definitions/a~1b%20c"},
        )
        | {"id": "http://example.com/a.json", "definitions": {"a/b c": STRING | {"id": "#word"}}},
        [{"a": 1, "b": ["x"], "c": "y"}],
    ),
}


def backwards(value):
    if isinstance(value, dict):
        return {key: backwards(item) for key, item in reversed(value.items())}
    return [backwards(item) for item in value] if isinstance(value, list) else value


class Tool:
    def __init__(self, schema, syntax, strict=False):
        self._syntax = SYNTAXES[syntax]
        self._grammar = ByteGrammar(
            arguments_rule(json_rule("f", schema, strict=strict), self._syntax.members).lark
        )
        self._types = argument_types(read_arguments(schema, strict=strict).value)

    def round_trip(self, arguments):
        """Returns what the parser makes of the arguments, or None if the grammar rules them out."""
        text = self._syntax._write_arguments(arguments)
        return self._parse(text) if self._grammar.allows(text) else None

    def random_arguments(self, rng):
        members = self._syntax.members
        enders = (
            (members.member.after, members.closing, *(members.notation.delimiters or ())) if members else ()
        )
        return self._parse(self._grammar.walk(rng, [*enders, *KEY_ENDS]))

    def _parse(self, text):
        if members := self._syntax.members:
            text, rest = _MemberArguments(members, self._types).read(text)
            assert not rest
        return json.loads(text)


def validator(schema):
    return jsonschema.validators.validator_for(schema)(schema)


@pytest.mark.parametrize("name", SCHEMAS)
def test_content_allows_valid_values_and_no_others(name):
    schema, values = SCHEMAS[name]
    rule = content_rule(json_rule("schema", schema, strict=True))
    grammar = ByteGrammar(rule.lark)
    assert rule.schema is None
    for value in values:
        validator(schema).validate(value)
        assert grammar.allows(json.dumps(value, indent=1))
    rng = random.Random(0)
    for _ in range(12):
        validator(schema).validate(json.loads(grammar.walk(rng, KEY_ENDS)))


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("name", SCHEMAS)
def test_arguments_come_back_as_they_were_and_are_valid(name, syntax):
    schema, values = SCHEMAS[name]
    rng = random.Random(0)
    for strict in (True, False):
        tool = Tool(schema, syntax, strict)
        for value in values:
            assert tool.round_trip(value if strict else backwards(value)) == value
        for _ in range(4):
            validator(schema).validate(tool.random_arguments(rng))


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ({"type": "integer", "minimum": 3, "maximum": 1}, 2),
        ({"type": "integer", "enum": ["1", "2"]}, 1),
        ({"type": "integer", "minimum": "0", "multipleOf": 0, "required": True}, -1),
        ({"type": "INTEGER", "maximum": 1e400}, 1),
        ({"type": "integer", "$ref": "https://example.com/a.json"}, 1),
        ({"type": "integer", "allOf": {}, "if": {"const": 1}, "then": False}, 1),
        ({"type": "object", "required": ["b"], "additionalProperties": False}, {"b": 1}),
        ({"type": "object", "properties": {"b": "string"}, "dependencies": {"b": ["c"]}}, {"b": 1}),
        ({"type": "array", "items": {"type": "string", "pattern": "(a"}}, ["b"]),
        (
            {
                "type": "array",
                "minItems": 1,
                "items": STRING | {"format": "date", "pattern": r"^\d\d/\d\d/\d{4}$"},
            },
            ["01/02/2003"],
        ),
    ],
)
def test_a_tool_that_is_not_strict_keeps_what_is_sound_in_a_faulty_schema(part, value):
    schema = an_object("a", a=part) | {"type": ["object"]}
    tool = Tool(schema, "hermes")
    assert tool.round_trip({"a": value}) == {"a": value}
    assert tool.round_trip({"a": "text"}) is tool.round_trip({}) is None
    with pytest.raises(RequestError):
        Tool(schema, "hermes", strict=True)


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"$ref": "#"},
        {"not": {}},
        an_object("a", a={"$ref": "#"}),
        an_object("a", a={"allOf": [STRING, INTEGER]}),
        an_object(a=False) | {"minProperties": 1, "additionalProperties": False},
    ],
)
def test_a_tool_that_nothing_can_match_may_still_be_called(schema, syntax):
    assert isinstance(Tool(schema, syntax).random_arguments(random.Random(0)), dict)


@pytest.mark.parametrize(
    ("branches", "are_apart"),
    [
        ([{"const": number} for number in range(300)], True),
        ([tagged(number) for number in range(300)], True),
        ([INTEGER | {"maximum": 0}, INTEGER | {"exclusiveMinimum": 0}], True),
        ([STRING | {"pattern": "^a"}, STRING | {"pattern": "^b"}, {"const": "c"}], True),
        ([an_object("a", a=STRING), an_object(b=STRING) | {"additionalProperties": False}], True),
        ([INTEGER | {"maximum": 0}, INTEGER | {"minimum": 0}], False),
        ([STRING | {"pattern": "^a"}, STRING | {"pattern": "b$"}], False),
        ([an_object("a", a=STRING), an_object("b", b=STRING)], False),
        ([{"type": "array", "items": STRING}, {"type": "array", "items": INTEGER}], False),
    ],
)
def test_one_of_needs_validation_only_if_its_branches_overlap(branches, are_apart):
    assert (content_rule(json_rule("schema", {"oneOf": branches})).schema is None) == are_apart


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}'),
        (DRAFT_4 | {"dependencies": {"a": ["b"]}}, '{"a": 1, "b": 1}', '{"a": 1}'),
        ({"items": {"multipleOf": 0.01}, "contains": {"const": 1}}, "[0.07, 1]", "[0.07]"),
        (
            {"patternProperties": {r"^(?!\0)[^]$": STRING}, "additionalProperties": False},
            '{"a": ""}',
            r'{"\u0000": ""}',
        ),
        ({"minimum": 2**60}, str(2**60), "1"),
    ],
)
def test_validation_catches_what_the_grammar_lets_through(schema, good, bad):
    rule = content_rule(json_rule("schema", schema))
    assert ByteGrammar(rule.lark).allows(good) and ByteGrammar(rule.lark).allows(bad)
    assert find_mismatch(rule.schema, good) is None
    assert find_mismatch(rule.schema, bad)


def test_a_schema_that_multiplies_out_is_cut_short():
    unions = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    rule = content_rule(json_rule("schema", {"type": "object", "allOf": unions}))
    assert rule.schema is not None and len(rule.lark) < 2_000_000


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_an_argument_may_be_a_string_in_one_branch_and_a_number_in_another(syntax):
    schema = {"anyOf": [an_object("ab", a=STRING, b=INTEGER), an_object("ac", a=INTEGER, c=INTEGER)]}
    tool = Tool(schema, syntax)
    for arguments in ({"a": "x", "b": 1}, {"a": 7, "c": 1}):
        assert tool.round_trip(arguments) == arguments
