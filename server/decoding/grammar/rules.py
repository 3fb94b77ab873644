"""The kinds of grammar that a request can give: a JSON schema, a regex, a list of choices, or Lark."""

import json
from typing import Any

from llguidance import regex_to_lark

from octavo.server.decoding.grammar.messages import Rule


def json_rule(param: str, schema: dict[str, Any], *, strict: bool = False) -> Rule:
    """Makes a rule of a JSON schema, which `GrammarBuilder` turns into Lark once it has checked its size.

    With `strict`, a schema that cannot be enforced in full is refused. Otherwise its replies are validated.
    """
    characters = len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")))
    return Rule(param, "", characters, schema=schema, is_strict=strict)


def regex_rule(param: str, regex: str) -> Rule:
    lark = f"start: /{regex_to_lark(regex, 'dw')}/" if regex else 'start: ""'
    return Rule(param, lark, len(regex))


def choice_rule(param: str, choices: list[str]) -> Rule:
    quoted = [json.dumps(choice, ensure_ascii=False) for choice in choices]
    return Rule(param, "start: CHOICE\nCHOICE: " + " | ".join(quoted), sum(map(len, quoted)))


def lark_rule(param: str, lark: str) -> Rule:
    return Rule(param, lark, len(lark))
