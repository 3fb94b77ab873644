"""LLVM's textual IR: types, constants, and the bodies of functions.

llvmlite has a builder for this, but making and printing its objects takes longer than compiling them.
"""

import struct
from dataclasses import dataclass, field
from functools import cache


@dataclass(frozen=True, eq=False)
class Type:
    """A scalar or vector type. Each has one instance, so types are compared with `is`."""

    text: str
    bits: int  # of an element
    lanes: int = 0  # 0 for a scalar
    vector_of: "Type | None" = None

    def __str__(self) -> str:
        return self.text

    @property
    def element(self) -> "Type":
        return self.vector_of or self

    def with_element(self, element: "Type") -> "Type":
        return vector(element, self.lanes) if self.lanes else element


I1, I8, I16, I32, I64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
F16 = Type("half", 16)
F32 = Type("float", 32)
F64 = Type("double", 64)
PTR = Type("ptr", 64)
VOID = Type("void", 0)


@cache
def vector(element: Type, lanes: int) -> Type:
    return Type(f"<{lanes} x {element}>", element.bits, lanes, element)


def literal(kind: Type, value: float | list[int]) -> str:
    """Spells a constant. A single number fills every lane of a vector."""
    if isinstance(value, list):
        return f"<{', '.join(f'{kind.element} {each}' for each in value)}>"
    if kind.lanes:
        return f"splat ({kind.element} {literal(kind.element, value)})"
    if kind is F32:  # spelt as the bits of a double
        return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", value))).hex()
    if kind is F64:
        return "0x" + struct.pack(">d", value).hex()
    return str(value)


class Body:
    """The text of one function, built an instruction at a time."""

    def __init__(self, header: str) -> None:
        self._header = header
        self._num_names = 0
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, str] = {}  # the pure instructions of the current block, and their names

    def __str__(self) -> str:
        return "\n".join([f"{self._header} {{", *self._allocations, *self._lines, "}"])

    def append(self, instruction: str) -> None:
        """Adds an instruction that has no result."""
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        """Adds an instruction, and returns the name of its result."""
        name = f"%{self.fresh_name()}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def assign_pure(self, instruction: str) -> str:
        """Like `assign`, for an instruction that touches no memory, and so is added only once in a block."""
        if (name := self._known.get(instruction)) is None:
            name = self._known[instruction] = self.assign(instruction)
        return name

    def allocate(self, kind: str) -> str:
        name = f"%{self.fresh_name()}"
        self._allocations.append(f"{name} = alloca {kind}, align 64")
        return name

    def fresh_name(self) -> str:
        self._num_names += 1
        return f"v{self._num_names}"

    def begin_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._known = {}


@dataclass
class Module:
    """Functions that are compiled together. `str(module)` is their IR."""

    declarations: dict[str, None] = field(default_factory=dict)  # of intrinsics, as an ordered set
    bodies: list[Body] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([*self.declarations, *map(str, self.bodies)])
