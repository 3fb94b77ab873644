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

MAX_LENGTH = 1 << 25  # characters of a string, or items of a list
_MAX_INTEGER_BITS = 1 << 14
# These filters and methods allocate as much as an argument asks for, so it is checked before they run.
_TAKE_A_LENGTH = ("batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "tojson", "zfill")


class TimeLimitExceeded(Exception):
    pass


class SizeLimitExceeded(Exception):
    pass


class BoundedSandbox(ImmutableSandboxedEnvironment):
    """A Jinja environment whose templates raise TimeLimitExceeded or SizeLimitExceeded when they run away."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._deadline = ContextVar("deadline", default=math.inf)
        # These take the context only because Jinja never folds such a filter into a constant.
        self.filters["_check_limits"] = pass_context(lambda _, value: self._check_limits(value))
        self.filters["_check_length"] = pass_context(lambda _, value: _check_length(value))

    def bounded_template(self, source: str) -> Template:
        """Compiles a template, with the checks inserted."""
        tree = _InsertChecks().visit(self.parse(source))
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
        """Runs every call that a template makes, and checks its arguments and its result."""
        if getattr(function, "__name__", None) in _TAKE_A_LENGTH:
            for argument in (*arguments, *keywords.values()):
                _check_length(argument)
        return self._check_limits(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Runs an intercepted operator. A huge repetition or power is refused before it is computed."""
        if operator == "*":
            for count, repeated in ((left, right), (right, left)):
                if isinstance(count, int) and isinstance(repeated, Sized):
                    _check_length(count * len(repeated))
        is_power = operator == "**" and isinstance(left, int) and isinstance(right, int)
        if is_power and left.bit_length() * right > _MAX_INTEGER_BITS:
            raise SizeLimitExceeded
        return _check_size(super().call_binop(context, operator, left, right))

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins the output of a template, a macro or a block."""
        output = []
        length = 0
        for piece in pieces:
            length = _check_length(length + len(piece))
            output.append(piece)
        return "".join(output)

    def _check_limits(self, value: T) -> T:
        """Returns the value, unless time is up or the value is too large."""
        if time.thread_time() > self._deadline.get():
            raise TimeLimitExceeded
        return _check_size(value)


class _InsertChecks(NodeTransformer):
    """Adds checks to the syntax tree at loops, filters and `~`, for which Jinja's sandbox has no hooks."""

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        check = _apply_filter("_check_limits", nodes.Const(None))
        loop.body.insert(0, nodes.ExprStmt(check, lineno=loop.lineno))
        return loop

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _apply_filter("_check_limits", node)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.name in _TAKE_A_LENGTH:
            node.args = [_apply_filter("_check_length", argument) for argument in node.args]
            for keyword in node.kwargs:
                keyword.value = _apply_filter("_check_length", keyword.value)
        return _apply_filter("_check_limits", node)


def _apply_filter(name: str, node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _check_length(length: T) -> T:
    """Returns the length of something that is about to be built, unless it is too large."""
    if isinstance(length, int) and length > MAX_LENGTH:
        raise SizeLimitExceeded
    return length


def _check_size(value: T) -> T:
    """Returns a value that has been built, unless it is too large."""
    if isinstance(value, str | list | tuple) and len(value) > MAX_LENGTH:
        raise SizeLimitExceeded
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise SizeLimitExceeded
    return value
