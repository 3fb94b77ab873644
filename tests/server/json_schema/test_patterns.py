"""Patterns and formats, against Python's own regexes and parsers."""

import datetime
import ipaddress
import itertools
import json
import random
import re
import uuid

import pytest

from octavo.server.decoding.grammar.rules import json_rule
from octavo.server.errors import RequestError
from octavo.server.json_schema.validation import find_mismatch
from octavo.server.runtime.schema_rules import content_rule
from tests.support.walks import ByteGrammar

ALPHABET = ["a", "B", "1", " ", "[", "]", "-", "\0", '"', "é", "🦙"]
TEXTS = [
    "".join(each) for size in range(4) for each in itertools.product(ALPHABET[: 14 - 2 * size], repeat=size)
]
TEXTS += [f"{first}{second}" for first in ALPHABET[-3:] for second in ALPHABET]


def rule_for(strict=False, **keywords):
    return content_rule(json_rule("schema", {"type": "string", **keywords}, strict=strict))


@pytest.mark.parametrize(
    ("pattern", "in_python"),
    [
        *(
            (each, each)
            for each in ("a", "^a", "a$", "^$|^1", "(^a$)|(^B)", "(^| )a($| )", "^(a|B1)*$", "(^a)?1")
        ),
        *(
            (each, each)
            for each in (r"^\w\W?$", r"^[\d-]{2,}?$", r"^\S\s", "^[]a]$", '^"', "(?i)^Ab", "a^|1")
        ),
        (r"^[^[\]]+$", r"^[^\[\]]+$"),
        (r"^[^\0]+$", r"^[^\x00]+$"),
        (r"^[\w-a]$", r"^[\w\-a]$"),
        ("^[^]$", "^.$"),
        ("a|[]", "a"),
        (r"^\u00e9|\ud83e\udd99$|\u{31}\cJ?", "^é|🦙$|1"),
        (r"^(?<name>a)\-{", r"^a-\{"),
        (r"^\p{L}\P{Ll}?$", "^[aBé][^aé]?$"),
        (r"\A[[:upper:][:digit:]]\z", "^[B1]$"),
        ("(?x) ^ a 1 # a comment", "^a1"),
    ],
)
def test_a_pattern_is_enforced_exactly_however_a_string_is_spelt(pattern, in_python):
    grammar = ByteGrammar(rule_for(strict=True, pattern=pattern).lark)
    for text in TEXTS:
        expected = bool(re.search(in_python, text, re.ASCII))
        assert grammar.allows(json.dumps(text)) == expected, text
        assert grammar.allows(json.dumps(text, ensure_ascii=False)) == expected, text


@pytest.mark.parametrize(
    "pattern", ["^(?!a)[a-z1]+$", r"\ba\b", r"^(.)\1$", "(?<=a)1", "^(?=.*1).{2}$", "(a$)*1", "(?m)^a$"]
)
def test_the_rest_of_an_irregular_pattern_is_enforced_and_all_of_it_is_validated(pattern):
    rule = rule_for(pattern=pattern)
    grammar = ByteGrammar(rule.lark)
    assert not grammar.allows('""')
    for text in TEXTS[:150]:
        reply = json.dumps(text)
        passes = grammar.allows(reply) and not find_mismatch(rule.schema, reply)
        assert passes == bool(re.search(pattern, text, re.ASCII)), text
    with pytest.raises(RequestError, match="pattern at '#' has"):
        rule_for(strict=True, pattern=pattern)


@pytest.mark.parametrize("pattern", ["(a", "a)", "[a", "*", "[z-a]", "a{2,1}", r"\p{Nope}", "\\", "(" * 999])
def test_a_malformed_pattern_is_named(pattern):
    with pytest.raises(RequestError, match="pattern at '#' is not a valid regex"):
        rule_for(pattern=pattern)


@pytest.mark.parametrize(
    ("name", "parse", "example"),
    [
        ("date", datetime.date.fromisoformat, "2024-02-29"),
        (
            "date-time",
            lambda text: datetime.datetime.fromisoformat(text.upper()),
            "2000-02-29T23:59:01.5+05:30",
        ),
        ("ipv4", ipaddress.IPv4Address, "192.0.2.255"),
        ("ipv6", ipaddress.IPv6Address, "2001:db8::1"),
        ("uuid", uuid.UUID, str(uuid.NAMESPACE_DNS)),
    ],
)
def test_a_format_allows_only_what_python_can_parse(name, parse, example):
    grammar = ByteGrammar(rule_for(format=name).lark)
    assert grammar.allows(json.dumps(example))
    rng = random.Random(0)
    for _ in range(20):
        parse(json.loads(grammar.walk(rng)))
