"""Writes the Lark of a rule that is a JSON schema, and decides what becomes of any part left out."""

from dataclasses import replace

from octavo.server.decoding.grammar.messages import Rule
from octavo.server.errors import RequestError
from octavo.server.json_schema.reading import Reading, read_arguments, read_schema
from octavo.server.json_schema.value_grammar import json_grammar
from octavo.server.text.reply_formats.argument_grammar import argument_grammar
from octavo.server.text.reply_formats.reply_format import MemberSyntax

_STRICT_HINT = "Take that out of the schema, or leave out strict."


def content_rule(rule: Rule) -> Rule:
    """Completes the rule for structured output. Unless it is strict, what it cannot enforce is validated."""
    if rule.schema is None:
        return rule
    reading = read_schema(rule.schema)
    _check(rule, reading, "no value")
    return replace(
        rule,
        lark=json_grammar(reading.value, rule.param),
        is_linkable=True,
        schema=reading.to_validate,
        has_cheap_tokens=reading.has_cheap_tokens and reading.to_validate is None,
    )


def arguments_rule(rule: Rule, syntax: MemberSyntax | None) -> Rule:
    """Completes the rule for a tool's arguments. Unless it is strict, nothing in its schema is refused."""
    reading = read_arguments(rule.schema, strict=rule.is_strict)
    if rule.is_strict:
        _check(rule, reading, "no object")
    grammar = argument_grammar(reading.value, syntax, rule.param, any_order=not rule.is_strict)
    if rule.is_strict and grammar.unenforced:
        fault = (
            f"{rule.param} cannot be enforced in this model's tool syntax: it has {grammar.unenforced[0]}."
        )
        raise RequestError(fault, rule.param, hint=_STRICT_HINT)
    rule = replace(
        rule, lark=grammar.lark, is_linkable=True, schema=None, has_cheap_tokens=reading.has_cheap_tokens
    )
    if rule.is_strict or rule.has_cheap_tokens:
        return rule
    return replace(
        rule, fallback=argument_grammar(reading.value, syntax, rule.param, any_order=True, outline=True).lark
    )


def _check(rule: Rule, reading: Reading, nothing: str) -> None:
    if reading.malformed:
        raise RequestError(f"{rule.param} is not a valid schema: {reading.malformed[0]}.", rule.param)
    if not reading.value.shapes:
        raise RequestError(f"{rule.param} cannot be enforced: {nothing} can match it.", rule.param)
    if rule.is_strict and reading.unenforced:
        raise RequestError(f"In {rule.param}, {reading.unenforced[0]}.", rule.param, hint=_STRICT_HINT)
