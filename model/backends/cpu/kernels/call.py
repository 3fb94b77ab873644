"""A call to a kernel, whose arguments are named and are checked against the kernel's signature.

A parameter that is annotated with a kind of `Array` is passed when the kernel runs. It may also be optional
(`F32Array | None`) or a tuple of arrays. Any other parameter is a constant, which is compiled into the code.
Emitted code checks nothing, so a mistake that is not caught here would read or write the wrong memory.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, NamedTuple, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.cpu.kernels.kernel import Array, F32Array, I32Array, Kernel
from octavo.model.backends.cpu.llvm.ir import Module
from octavo.model.plan.ops import Buffer


class IndexBuffer(Buffer):
    """int32 [rows, width]. It takes its memory from the same pool as the buffers of floats."""


class Call:
    """A kernel and its arguments. A missing, extra or wrongly typed argument raises TypeError."""

    def __init__(self, emit: Callable[..., None], /, **arguments: Any) -> None:
        _check(emit, arguments)
        self.emit = emit
        self._arguments = arguments
        self.arrays: list[Buffer | NDArray[Any]] = []  # in the order of the kernel's parameters
        constants: list[Hashable] = []
        for name, parameter in _parameters(emit).items():
            if parameter.array_type is None:
                constants.append(arguments[name])
            else:
                arrays = _as_tuple(arguments[name])
                self.arrays += arrays
                constants.append(len(arrays))  # the code differs if an optional array is absent
        self.specialization: Hashable = (emit, *constants)  # calls that agree in this share their code

    def emit_into(self, module: Module, function_name: str, isa: InstructionSet) -> None:
        """Adds the kernel to a module, specialized for this call's constants."""
        kernel = Kernel(module, function_name, isa)
        bound = dict(self._arguments)
        for name, parameter in _parameters(self.emit).items():
            if parameter.array_type is None or bound[name] is None:
                continue
            if isinstance(bound[name], tuple):
                bound[name] = tuple(kernel.next_argument(parameter.array_type) for _ in bound[name])
            else:
                bound[name] = kernel.next_argument(parameter.array_type)
        self.emit(kernel, **bound)
        kernel.finish()


class _Parameter(NamedTuple):
    expected: str  # for error messages
    accepts: Callable[[Any], bool]
    array_type: type[Array] | None = None  # None for a constant


def _check(emit: Callable[..., None], arguments: Mapping[str, Any]) -> None:
    parameters = _parameters(emit)
    problems = [f"there is no argument {name!r}" for name in arguments if name not in parameters]
    for name, parameter in parameters.items():
        if name not in arguments:
            problems.append(f"argument {name!r} is missing")
        elif not parameter.accepts(arguments[name]):
            problems.append(
                f"argument {name!r} must be {parameter.expected}, not {_describe(arguments[name])}"
            )
    if problems:
        raise TypeError(f"kernel {emit.__name__}: {'; '.join(problems)}")


@cache
def _parameters(emit: Callable[..., None]) -> dict[str, _Parameter]:
    """Reads a kernel's signature, but for the first parameter, which is the `Kernel`."""
    _, *declared = inspect.signature(emit).parameters.values()
    return {each.name: _parameter(each.annotation) for each in declared}


def _parameter(annotation: Any) -> _Parameter:
    """Interprets an annotation: a class, `T | None`, `tuple[T, ...]` or a `Literal` of strings."""
    origin = get_origin(annotation)
    members = get_args(annotation)
    if origin is Literal:
        return _Parameter(f"one of {members}", lambda value: isinstance(value, str) and value in members)
    if origin is UnionType:
        present = _parameter(members[0])
        return present._replace(
            expected=f"{present.expected} or None",
            accepts=lambda value: value is None or present.accepts(value),
        )
    if origin is tuple:
        item = _parameter(members[0])
        return item._replace(
            expected=f"a tuple of {item.expected}",
            accepts=lambda value: isinstance(value, tuple) and all(map(item.accepts, value)),
        )
    if issubclass(annotation, Array):
        return _Parameter(f"{annotation.dtype}[]", lambda value: _fits(value, annotation), annotation)
    # NumPy's numbers will do, and so will an integer in place of a float.
    accepted = {int: Integral, float: Real}.get(annotation, annotation)
    return _Parameter(annotation.__name__, lambda value: isinstance(value, accepted))


def _fits(value: object, array_type: type[Array]) -> bool:
    if isinstance(value, Buffer):
        return array_type is _array_type_of(value)
    return isinstance(value, np.ndarray) and value.dtype == array_type.dtype


def _array_type_of(buffer: Buffer) -> type[Array]:
    return I32Array if isinstance(buffer, IndexBuffer) else F32Array


def _describe(value: object) -> str:
    if isinstance(value, Buffer):
        return f"{_array_type_of(value).dtype}[]"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}[]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe, value))})"
    return repr(value)


def _as_tuple(arrays: Any) -> tuple[Any, ...]:
    if arrays is None:
        return ()
    return arrays if isinstance(arrays, tuple) else (arrays,)
