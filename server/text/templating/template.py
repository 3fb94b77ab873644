"""Renders a Jinja chat template, with the variables, filters and tags that transformers gives it.

A template comes with the model and is untrusted code, so it runs in a sandbox.
"""

import json
import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from octavo.server.errors import RequestError
from octavo.server.text.chat import Message
from octavo.server.text.templating.sandbox import (
    MAX_LENGTH,
    BoundedSandbox,
    SizeLimitExceeded,
    TimeLimitExceeded,
)


class TemplateRefusal(RequestError):
    """A template raised an error of its own, or failed on what it was given."""


class ChatTemplate:
    """One compiled chat template."""

    def __init__(self, source: str, special_tokens: dict[str, str], seconds: float = math.inf) -> None:
        """Compiles the template, or raises jinja2's TemplateSyntaxError.

        `special_tokens` holds variables such as `bos_token` and `eos_token`. `seconds` limits each rendering.
        """
        environment = BoundedSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = _strftime_now
        self.source = source
        self._environment = environment
        self._template = environment.bounded_template(source)
        self._special_tokens = special_tokens
        self._seconds = seconds

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Returns the prompt for these messages. Any failure of the template becomes a RequestError."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        context = {**self._special_tokens, **defaults, **variables, "messages": messages}
        try:
            with self._environment.time_limit(self._seconds):
                return self._template.render(context)
        except TimeLimitExceeded:
            fault = f"The chat template took over {self._seconds} s on the messages."
            hint = "Send fewer, or raise --max-template-seconds."
            raise RequestError(fault, "messages", hint=hint) from None
        except SizeLimitExceeded:
            fault = f"The chat template made over {MAX_LENGTH:,} characters of the messages."
            raise RequestError(fault, "messages") from None
        except Exception as error:  # a template can fail in any way that Python can
            raise TemplateRefusal(f"The chat template refused the messages: {error}", "messages") from None


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces Jinja's own `tojson` filter, which sorts keys and escapes HTML."""
    value = list(value) if isinstance(value, Iterator) else value  # as `map` and `select` give
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
