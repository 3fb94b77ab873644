"""Renders a chat template as transformers does. A template is a stranger's code, so it runs in a sandbox."""

import json
import math
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from octavo.server.errors import RequestError
from octavo.server.text.sandbox import LARGEST_VALUE, BoundedSandbox, TooLarge, TooSlow

Message: TypeAlias = dict[
    str, Any
]  # as transformers takes it: the content is a string, and arguments are parsed


class ChatTemplate:
    def __init__(self, source: str, roles: dict[str, str], seconds: float = math.inf) -> None:
        """Raises jinja2's TemplateSyntaxError. `roles` holds `bos_token` and its kin."""
        environment = BoundedSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _raise,
            "strftime_now": lambda f: datetime.now().strftime(f),
        }
        self.source = source
        self._environment = environment
        self._template = environment.bounded_template(source)
        self._roles = roles
        self._seconds = seconds

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            with self._environment.time_limit(self._seconds):
                return self._template.render({**self._roles, **usual, **variables, "messages": messages})
        except TooSlow:
            fault = f"The chat template took over {self._seconds} s on the messages."
            raise RequestError(
                fault, "messages", hint="Send fewer, or raise --max-template-seconds."
            ) from None
        except TooLarge:
            fault = f"The chat template made over {LARGEST_VALUE:,} characters of the messages."
            raise RequestError(fault, "messages") from None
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
