"""LLVM's textual IR: types, constants, and the bodies of functions.

llvmlite has a builder for this, but making and printing its objects takes longer than compiling them.
"""

import struct
from dataclasses import dataclass, field
from functools import cache


@dataclass(frozen=True, eq=False)
class Type:
    """Each exists once."""

    text: str
    bits: int  # of an element
    lanes: int = 0  # 0 for a scalar
    of: "Type | None" = None

    def __str__(self) -> str:
        return self.text

    @property
    def element(self) -> "Type":
        return self.of or self

    def with_element(self, element: "Type") -> "Type":
        return vector(element, self.lanes) if self.lanes else element


I1, I8, I16, I32, I64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
F16, F32, PTR, VOID = Type("half", 16), Type("float", 32), Type("ptr", 64), Type("void", 0)


@cache
def vector(element: Type, lanes: int) -> Type:
    return Type(f"<{lanes} x {element}>", element.bits, lanes, element)


def literal(kind: Type, value: float | list[int]) -> str:
    """A number fills every lane of a vector."""
    if isinstance(value, list):
        return f"<{', '.join(f'{kind.element} {each}' for each in value)}>"
    if kind.lanes:
        return f"splat ({kind.element} {literal(kind.element, value)})"
    if kind is F32:  # spelt as the bits of a double
        return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", value))).hex()
    return str(value)


class Body:
    def __init__(self, header: str) -> None:
        self._header, self._count = header, 0
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, str] = {}  # the pure instructions of the current block, and their names

    def __str__(self) -> str:
        return "\n".join([f"{self._header} {{", *self._allocations, *self._lines, "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def get(self, instruction: str) -> str:
        name = f"%{self.fresh()}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Like `get`, for one that neither reads nor writes memory, and so need not be repeated."""
        if (name := self._known.get(instruction)) is None:
            name = self._known[instruction] = self.get(instruction)
        return name

    def allocate(self, kind: str) -> str:
        name = f"%{self.fresh()}"
        self._allocations.append(f"{name} = alloca {kind}, align 64")
        return name

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._known = {}


@dataclass
class Module:
    declarations: dict[str, None] = field(default_factory=dict)
    bodies: list[Body] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([*self.declarations, *map(str, self.bodies)])
