"""Jinja's immutable sandbox, with limits on a rendering's time and on the size of what it builds.

The limits are checked at each turn of a loop, and at each call, filter and operator that can enlarge a value.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

T = TypeVar("T")

LARGEST_VALUE = 1 << 25  # characters of a text, or items of a list
_LARGEST_INTEGER_BITS = 1 << 14
_TAKE_A_WIDTH = ("batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "tojson", "zfill")


class TooSlow(Exception):
    pass


class TooLarge(Exception):
    pass


class BoundedSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._deadline = ContextVar("deadline", default=math.inf)
        # A filter that takes the context is never folded into a constant.
        self.filters["_bounded"] = pass_context(lambda _, value: self._bounded(value))
        self.filters["_width"] = pass_context(lambda _, value: _width(value))

    def bounded_template(self, source: str) -> Template:
        tree = _AddChecks().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Limits this thread's CPU time, which does not depend on how busy the machine is."""
        token = self._deadline.set(time.thread_time() + seconds)
        try:
            yield
        finally:
            self._deadline.reset(token)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if getattr(function, "__name__", None) in _TAKE_A_WIDTH:
            for argument in (*arguments, *keywords.values()):
                _width(argument)
        return self._bounded(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for count, repeated in ((left, right), (right, left)) if operator == "*" else ():
            if isinstance(count, int) and isinstance(repeated, Sized):
                _width(count * len(repeated))
        is_power = operator == "**" and isinstance(left, int) and isinstance(right, int)
        if is_power and left.bit_length() * right > _LARGEST_INTEGER_BITS:
            raise TooLarge
        return _small(super().call_binop(context, operator, left, right))

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins the output of a template, a macro or a block."""
        kept = []
        size = 0
        for piece in pieces:
            size = _width(size + len(piece))
            kept.append(piece)
        return "".join(kept)

    def _bounded(self, value: T) -> T:
        if time.thread_time() > self._deadline.get():
            raise TooSlow
        return _small(value)


class _AddChecks(NodeTransformer):
    """The sandbox has no hooks of its own for loops, filters and `~`."""

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        loop.body.insert(0, nodes.ExprStmt(_through("_bounded", nodes.Const(None)), lineno=loop.lineno))
        return loop

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through("_bounded", node)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.name in _TAKE_A_WIDTH:
            node.args = [_through("_width", argument) for argument in node.args]
            for keyword in node.kwargs:
                keyword.value = _through("_width", keyword.value)
        return _through("_bounded", node)


def _through(name: str, node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _width(value: T) -> T:
    if isinstance(value, int) and value > LARGEST_VALUE:
        raise TooLarge
    return value


def _small(value: T) -> T:
    if isinstance(value, str | list | tuple) and len(value) > LARGEST_VALUE:
        raise TooLarge
    if isinstance(value, int) and value.bit_length() > _LARGEST_INTEGER_BITS:
        raise TooLarge
    return value
