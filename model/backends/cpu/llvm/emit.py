"""Python that runs once, at load, and leaves machine code behind.

A Python `for` unrolls; `with f.loop(...)` is a loop in the emitted code. There is no fast-math: the order
written is the order run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from octavo.model.backends.cpu.llvm.ir import (
    F16,
    F32,
    I1,
    I32,
    I64,
    PTR,
    VOID,
    Body,
    Module,
    Type,
    literal,
    vector,
)

Operand: TypeAlias = "Value | int | float"

_IDENTITIES = {"add": 0, "mul": 1, "udiv": 1, "shl": 0, "lshr": 0}


def _arithmetic(on_int: str, on_float: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        how = on_float if self.element is F32 else on_int
        if isinstance(other, int) and _IDENTITIES.get(how) == other:
            return self
        return self.f.pure(self.type, f"{how} {self}, {self.like(other).name}")

    return apply


def _comparison(on_int: str, on_float: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        how = f"fcmp {on_float}" if self.element is F32 else f"icmp {on_int}"
        return self.f.pure(self.type.with_element(I1), f"{how} {self}, {self.like(other).name}")

    return apply


class Value:
    """A scalar or a vector, with Python's operators. A number beside a vector fills every lane."""

    def __init__(self, f: "Function", kind: Type, name: str) -> None:
        self.f, self.type, self.name = f, kind, name
        self.element, self.lanes = kind.element, kind.lanes or 1

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __truediv__ = _arithmetic("sub", "fsub"), _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of indices, which are never negative
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__, signed_shift = _arithmetic("shl"), _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__, equals = _comparison("sgt", "ogt"), _comparison("sge", "oge"), _comparison("eq", "oeq")

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the emitted code runs")

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.f.constant(self.type, other)

    def to(self, element: Type, *, signed: bool = True) -> "Value":
        """Converts each lane's value: integers to another width or to float, or floats to another width."""
        is_narrower = element.bits < self.element.bits
        if self.element in (F16, F32):
            how = "fptrunc" if is_narrower else "fpext"
        else:
            how = "sitofp" if element is F32 else "trunc" if is_narrower else "sext" if signed else "zext"
        return self if element is self.element else self._cast(how, self.type.with_element(element))

    def view(self, element: Type) -> "Value":
        """The same bits, as a vector of another element."""
        return self._cast("bitcast", vector(element, self.lanes * self.element.bits // element.bits))

    def _cast(self, how: str, kind: Type) -> "Value":
        return self if kind is self.type else self.f.pure(kind, f"{how} {self} to {kind}")

    def magnitude(self) -> "Value":
        """Of floats, as integers. They compare alike, and a NaN is the largest, so a maximum keeps it."""
        return self.view(I32) & 0x7FFFFFFF

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        return self.f.pure(self.type, f"select {condition}, {self}, {self.like(otherwise)}")

    def max(self, other: Operand) -> "Value":
        """A NaN in `self` stays, and one in `other` is passed over. So too for `min`."""
        return self.like(other).where(self < other, self)

    def min(self, other: Operand) -> "Value":
        return self.like(other).where(self > other, self)

    def lane(self, index: Operand = 0) -> "Value":
        return self.f.pure(self.element, f"extractelement {self}, {self.f.index(index)}")

    def splat(self, lanes: int) -> "Value":
        one = vector(self.type, 1)
        return self.f.pure(one, f"insertelement {one} poison, {self}, i32 0").shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: Operand = 0) -> "Value":
        """Picks lanes by number; those of `other` follow this vector's."""
        mask = self.f.constant(vector(I32, len(order)), list(order) if any(order) else 0)
        return self.f.pure(
            vector(self.element, len(order)), f"shufflevector {self}, {self.like(other)}, {mask}"
        )

    def resized(self, lanes: int) -> "Value":
        """Drops the last lanes, or appends zeros."""
        return self if lanes == self.lanes else self.shuffle([min(i, self.lanes) for i in range(lanes)])

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combines the lanes in a fixed order. Every lane ends up with the result."""
        value, distance = self, self.lanes // 2
        while distance:
            value = combine(value, value.shuffle([i ^ distance for i in range(self.lanes)]))
            distance //= 2
        return value

    def sum(self) -> "Value":
        return self.fold(Value.__add__)


class Pointer:
    """An address and the type that lies there. Adding to it moves by elements. Nothing checks bounds."""

    def __init__(self, base: Value, element: Type, offset: int = 0) -> None:
        """The offset, in bytes, is kept apart so that it ends up inside the load or store."""
        self.f, self.element, self._base, self._offset = base.f, element, base, offset

    @property
    def address(self) -> Value:
        return self._base + self._offset

    def __add__(self, elements: Value | int) -> "Pointer":
        distance = elements * (self.element.bits // 8)
        if isinstance(distance, Value):
            return Pointer(self._base + distance, self.element, self._offset)
        return Pointer(self._base, self.element, self._offset + distance)

    def __getitem__(self, index: Value | int) -> Value:
        """One element. An integer is widened, to serve as an index."""
        value = (self + index)._read(self.element)
        return value if self.element is F32 else value.to(I64)

    def cast(self, element: Type) -> "Pointer":
        return Pointer(self._base, element, self._offset)

    def load(self, lanes: int) -> Value:
        return self._read(vector(self.element, lanes))

    def broadcast(self, lanes: int) -> Value:
        return self._read(self.element).splat(lanes)

    def store(self, value: Value) -> None:
        self.f.body.do(f"store {value}, {self._pointer()}, align 1")

    def prefetch(self) -> None:
        """A hint, harmless at any address."""
        read, keep_close, data = (self.f.constant(I32, flag) for flag in (0, 3, 1))
        self.f.intrinsic("llvm.prefetch.p0", VOID, self._pointer(), read, keep_close, data)

    def acquire(self) -> Value:
        return self.f.get(I64, f"load atomic i64, {self._pointer()} acquire, align 8")

    def release(self, value: Operand) -> None:
        self.f.body.do(f"store atomic {self.f.index(value)}, {self._pointer()} release, align 8")

    def atomic_subtract(self, value: Value) -> None:
        self.f.get(I64, f"atomicrmw sub {self._pointer()}, {value} acq_rel")

    def compare_and_swap(self, old: Value, new: Value) -> Value:
        """Whether `old` was there, and so was replaced."""
        outcome = self.f.body.get(f"cmpxchg {self._pointer()}, {old}, {new} acq_rel acquire")
        return self.f.pure(I1, f"extractvalue {{i64, i1}} {outcome}, 1")

    def _pointer(self) -> Value:
        base = self.f.pure(PTR, f"inttoptr {self._base} to ptr")
        return self.f.pure(PTR, f"getelementptr i8, {base}, i64 {self._offset}") if self._offset else base

    def _read(self, kind: Type) -> Value:
        return self.f.get(kind, f"load {kind}, {self._pointer()}, align 1")


class Variable:
    """A mutable local. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._f, self._initial = initial.f, initial
        self._slot = initial.f.body.allocate(initial.type.text)
        self.set(initial)

    def get(self) -> Value:
        return self._f.get(self._initial.type, f"load {self._initial.type}, ptr {self._slot}")

    def set(self, value: Operand) -> None:
        self._f.body.do(f"store {self._initial.like(value)}, ptr {self._slot}")


class Function:
    """Builds one function that takes 64-bit integers and returns nothing."""

    def __init__(self, module: Module, name: str, parameters: int) -> None:
        self._module, self._name = module, name
        self.parameters = [Value(self, I64, f"%p{number}") for number in range(parameters)]
        self.body = Body(f"define void @{name}({_listed(self.parameters)}) noinline nounwind")

    def finish(self) -> None:
        self.body.do("ret void")
        self._module.bodies.append(self.body)

    def get(self, kind: Type, instruction: str) -> Value:
        return Value(self, kind, self.body.get(instruction))

    def pure(self, kind: Type, instruction: str) -> Value:
        return Value(self, kind, self.body.pure(instruction))

    def constant(self, kind: Type, value: float | list[int]) -> Value:
        return Value(self, kind, literal(kind, value))

    def index(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def scratch(self, element: Type, count: int) -> Pointer:
        """Uninitialized memory on the running thread's stack."""
        slot = self.body.allocate(f"[{count} x {element}]")
        return Pointer(self.pure(I64, f"ptrtoint ptr {slot} to i64"), element)

    def intrinsic(self, name: str, returns: Type, *arguments: Value) -> Value:
        self._module.declarations[f"declare {returns} @{name}({_listed([a.type for a in arguments])})"] = None
        call = f"call {returns} @{name}({_listed(arguments)})"
        if returns is VOID:
            self.body.do(call)
            return Value(self, VOID, "")
        return self.pure(returns, call)

    def call(self, target: "Function | Value | int", *arguments: Operand) -> None:
        """Calls an emitted function, or the native one at an address."""
        if isinstance(target, Function):
            name = f"@{target._name}"
        else:
            name = self.body.pure(f"inttoptr {self.index(target)} to ptr")
        self.body.do(f"call void {name}({_listed([self.index(a) for a in arguments])})")

    def call_for_status(self, address: Value, *arguments: Operand) -> Value:
        """Calls a C function that returns an int. Its own int parameters ignore their words' upper halves."""
        name = self.body.pure(f"inttoptr {address} to ptr")
        return self.get(I32, f"call i32 {name}({_listed([self.index(a) for a in arguments])})")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, done = self.body.fresh(), self.body.fresh()
        self.body.do(f"br {condition}, label %{then}, label %{done}")
        self.body.begin(then)
        yield
        self.body.do(f"br label %{done}")
        self.body.begin(done)

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, again, done = (self.body.fresh() for _ in range(3))
        self.body.do(f"br label %{test}")
        self.body.begin(test)
        self.body.do(f"br {condition()}, label %{again}, label %{done}")
        self.body.begin(again)
        yield
        self.body.do(f"br label %{test}")
        self.body.begin(done)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        counter = Variable(self.index(start))
        with self.while_(lambda: counter.get() < stop):
            yield counter.get()
            counter.set(counter.get() + step)

    def spans(self, length: int, step: int) -> Iterator[tuple[Value, int]]:
        """Covers a length known now with (start, size): a loop over whole steps, then what is left."""
        whole = length - length % step
        if whole:
            with self.loop(0, whole, step) as start:
                yield start, step
        if whole < length:
            yield self.index(whole), length - whole

    def tiles(self, start: Operand, stop: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Covers a run-time range with (start, size): a loop for each size. The last must fit exactly."""
        for size in sizes:
            end = stop - (stop - start) % size
            with self.loop(start, end, size) as first:
                yield first, size
            start = end


def _listed(items: Sequence[Value | Type]) -> str:
    return ", ".join(map(str, items))
