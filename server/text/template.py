"""Renders a chat template as transformers does. A template is a stranger's code, so it runs in a sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from octavo.server.errors import RequestError

Message: TypeAlias = dict[
    str, Any
]  # as transformers takes it: the content is a string, and arguments are parsed


class ChatTemplate:
    def __init__(self, source: str, roles: dict[str, str]) -> None:
        """Raises jinja2's TemplateSyntaxError. `roles` holds `bos_token` and its kin."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _raise,
            "strftime_now": lambda f: datetime.now().strftime(f),
        }
        self.source, self._template, self._roles = source, environment.from_string(source), roles

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**self._roles, **usual, **variables, "messages": messages})
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(f"The chat template refused the messages: {error}", "messages") from None


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
