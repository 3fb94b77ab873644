"""A small language for writing kernels: Python that runs once, at load, and emits LLVM IR.

A Python `for` unrolls; `with f.loop(...)` is a loop in the emitted code. There is no fast-math: the order
written is the order run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from octavo.model.backends.cpu.llvm.ir import (
    F16,
    F32,
    F64,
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

_IDENTITIES = {"add": 0, "mul": 1, "udiv": 1, "shl": 0, "lshr": 0}  # right operands that change nothing


def _arithmetic(on_int: str, on_float: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        opcode = on_float if self.element in (F32, F64) else on_int
        if isinstance(other, int) and _IDENTITIES.get(opcode) == other:
            return self
        return self.f.pure(self.type, f"{opcode} {self}, {self.like(other).name}")

    return apply


def _comparison(on_int: str, on_float: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        opcode = f"fcmp {on_float}" if self.element in (F32, F64) else f"icmp {on_int}"
        return self.f.pure(self.type.with_element(I1), f"{opcode} {self}, {self.like(other).name}")

    return apply


class Value:
    """A scalar or a vector, with Python's operators. A number beside a vector fills every lane."""

    def __init__(self, f: "Function", kind: Type, name: str) -> None:
        self.f = f
        self.type = kind
        self.name = name
        self.element = kind.element
        self.lanes = kind.lanes or 1

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __truediv__ = _arithmetic("", "fdiv")
    # Only indices are divided, and they are never negative.
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    signed_shift = _arithmetic("ashr")
    __lt__ = _comparison("slt", "olt")
    __le__ = _comparison("sle", "ole")
    __gt__ = _comparison("sgt", "ogt")
    __ge__ = _comparison("sge", "oge")
    equals = _comparison("eq", "oeq")

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the emitted code runs")

    def like(self, other: Operand) -> "Value":
        """Turns a number into a constant of this value's type. A value is returned as it is."""
        return other if isinstance(other, Value) else self.f.constant(self.type, other)

    def to(self, element: Type, *, signed: bool = True) -> "Value":
        """Converts each lane's value: integers to another width or to float, or floats to another width."""
        is_narrower = element.bits < self.element.bits
        if self.element in (F16, F32, F64):
            opcode = "fptrunc" if is_narrower else "fpext"
        elif element is F32:
            opcode = "sitofp"
        elif is_narrower:
            opcode = "trunc"
        else:
            opcode = "sext" if signed else "zext"
        return self if element is self.element else self._cast(opcode, self.type.with_element(element))

    def view(self, element: Type) -> "Value":
        """Reinterprets the same bits as a vector of another element type."""
        return self._cast("bitcast", vector(element, self.lanes * self.element.bits // element.bits))

    def _cast(self, opcode: str, kind: Type) -> "Value":
        return self if kind is self.type else self.f.pure(kind, f"{opcode} {self} to {kind}")

    def abs_bits(self) -> "Value":
        """Returns the bits of each float's absolute value, as int32.

        They compare as the floats do, except that a NaN is the largest, so a maximum keeps it.
        """
        return self.view(I32) & 0x7FFFFFFF

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        """Keeps this value where the condition holds, and takes `otherwise` elsewhere."""
        return self.f.pure(self.type, f"select {condition}, {self}, {self.like(otherwise)}")

    def max(self, other: Operand) -> "Value":
        """Takes the larger of each lane. Here and in `min`, only a NaN in `self` reaches the result."""
        return self.like(other).where(self < other, self)

    def min(self, other: Operand) -> "Value":
        return self.like(other).where(self > other, self)

    def lane(self, index: Operand = 0) -> "Value":
        return self.f.pure(self.element, f"extractelement {self}, {self.f.index(index)}")

    def splat(self, lanes: int) -> "Value":
        """Copies a scalar into every lane of a vector."""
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

    def reduce_lanes(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combines the lanes in a fixed order. Every lane ends up with the result."""
        value = self
        distance = self.lanes // 2
        while distance:
            value = combine(value, value.shuffle([i ^ distance for i in range(self.lanes)]))
            distance //= 2
        return value

    def sum(self) -> "Value":
        return self.reduce_lanes(Value.__add__)


class Pointer:
    """An address and the type that lies there. Adding to it moves by elements. Nothing checks bounds."""

    def __init__(self, base: Value, element: Type, offset: int = 0) -> None:
        self.f = base.f
        self.element = element
        self._base = base
        self._offset = offset  # in bytes, and kept apart so that it ends up inside the load or store

    @property
    def address(self) -> Value:
        return self._base + self._offset

    def __add__(self, elements: Value | int) -> "Pointer":
        distance = elements * (self.element.bits // 8)
        if isinstance(distance, Value):
            return Pointer(self._base + distance, self.element, self._offset)
        return Pointer(self._base, self.element, self._offset + distance)

    def __getitem__(self, index: Value | int) -> Value:
        """Loads one element. An integer is widened to 64 bits, to serve as an index."""
        value = (self + index)._read(self.element)
        return value if self.element in (F32, F64) else value.to(I64)

    def cast(self, element: Type) -> "Pointer":
        return Pointer(self._base, element, self._offset)

    def load(self, lanes: int) -> Value:
        return self._read(vector(self.element, lanes))

    def broadcast(self, lanes: int) -> Value:
        """Loads one element into every lane."""
        return self._read(self.element).splat(lanes)

    def store(self, value: Value) -> None:
        self.f.body.append(f"store {value}, {self._pointer()}, align 1")

    def prefetch(self) -> None:
        """Asks for the cache line at this address. It is only a hint, and is harmless at any address."""
        read, keep_close, data = (self.f.constant(I32, flag) for flag in (0, 3, 1))
        self.f.intrinsic("llvm.prefetch.p0", VOID, self._pointer(), read, keep_close, data)

    def load_acquire(self) -> Value:
        return self.f.instruction(I64, f"load atomic i64, {self._pointer()} acquire, align 8")

    def store_release(self, value: Operand) -> None:
        self.f.body.append(f"store atomic {self.f.index(value)}, {self._pointer()} release, align 8")

    def atomic_subtract(self, value: Value) -> None:
        self.f.instruction(I64, f"atomicrmw sub {self._pointer()}, {value} acq_rel")

    def compare_and_swap(self, old: Value, new: Value) -> Value:
        """Atomically replaces `old` with `new`, and returns whether `old` was there."""
        outcome = self.f.body.assign(f"cmpxchg {self._pointer()}, {old}, {new} acq_rel acquire")
        return self.f.pure(I1, f"extractvalue {{i64, i1}} {outcome}, 1")

    def _pointer(self) -> Value:
        base = self.f.pure(PTR, f"inttoptr {self._base} to ptr")
        return self.f.pure(PTR, f"getelementptr i8, {base}, i64 {self._offset}") if self._offset else base

    def _read(self, kind: Type) -> Value:
        return self.f.instruction(kind, f"load {kind}, {self._pointer()}, align 1")


class Variable:
    """A mutable local. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._f = initial.f
        self._initial = initial
        self._slot = initial.f.body.allocate(initial.type.text)
        self.set(initial)

    def get(self) -> Value:
        return self._f.instruction(self._initial.type, f"load {self._initial.type}, ptr {self._slot}")

    def set(self, value: Operand) -> None:
        self._f.body.append(f"store {self._initial.like(value)}, ptr {self._slot}")


class Function:
    """Builds one function that takes 64-bit integers and returns nothing."""

    def __init__(self, module: Module, name: str, parameters: int) -> None:
        self._module = module
        self._name = name
        self.parameters = [Value(self, I64, f"%p{number}") for number in range(parameters)]
        self.body = Body(f"define void @{name}({_join(self.parameters)}) noinline nounwind")

    def finish(self) -> None:
        self.body.append("ret void")
        self._module.bodies.append(self.body)

    def instruction(self, kind: Type, text: str) -> Value:
        """Emits one instruction whose result has this type."""
        return Value(self, kind, self.body.assign(text))

    def pure(self, kind: Type, text: str) -> Value:
        """Like `instruction`, for one that touches no memory, and whose earlier result can be reused."""
        return Value(self, kind, self.body.assign_pure(text))

    def constant(self, kind: Type, value: float | list[int]) -> Value:
        return Value(self, kind, literal(kind, value))

    def index(self, value: Operand) -> Value:
        """Turns a number into a 64-bit constant. A value is returned as it is."""
        return value if isinstance(value, Value) else self.constant(I64, value)

    def scratch(self, element: Type, count: int) -> Pointer:
        """Reserves uninitialized memory on the running thread's stack."""
        slot = self.body.allocate(f"[{count} x {element}]")
        return Pointer(self.pure(I64, f"ptrtoint ptr {slot} to i64"), element)

    def intrinsic(self, name: str, returns: Type, *arguments: Value) -> Value:
        self._module.declarations[f"declare {returns} @{name}({_join([a.type for a in arguments])})"] = None
        call = f"call {returns} @{name}({_join(arguments)})"
        if returns is VOID:
            self.body.append(call)
            return Value(self, VOID, "")
        return self.pure(returns, call)

    def call(self, target: "Function | Value | int", *arguments: Operand) -> None:
        """Calls an emitted function, or the native one at an address."""
        if isinstance(target, Function):
            name = f"@{target._name}"
        else:
            name = self.body.assign_pure(f"inttoptr {self.index(target)} to ptr")
        self.body.append(f"call void {name}({_join([self.index(a) for a in arguments])})")

    def call_for_status(self, address: Value, *arguments: Operand) -> Value:
        """Calls a C function that returns an int. Its own int parameters ignore their words' upper halves."""
        name = self.body.assign_pure(f"inttoptr {address} to ptr")
        return self.instruction(I32, f"call i32 {name}({_join([self.index(a) for a in arguments])})")

    @contextmanager
    def if_(self, condition: Value) -> Iterator[None]:
        then = self.body.fresh_name()
        done = self.body.fresh_name()
        self.body.append(f"br {condition}, label %{then}, label %{done}")
        self.body.begin_block(then)
        yield
        self.body.append(f"br label %{done}")
        self.body.begin_block(done)

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, again, done = (self.body.fresh_name() for _ in range(3))
        self.body.append(f"br label %{test}")
        self.body.begin_block(test)
        self.body.append(f"br {condition()}, label %{again}, label %{done}")
        self.body.begin_block(again)
        yield
        self.body.append(f"br label %{test}")
        self.body.begin_block(done)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Emits `for counter in range(start, stop, step)`."""
        counter = Variable(self.index(start))
        with self.while_(lambda: counter.get() < stop):
            yield counter.get()
            counter.set(counter.get() + step)

    def spans(self, length: int, step: int) -> Iterator[tuple[Value, int]]:
        """Covers a length that is known at load with (start, size) pairs.

        The caller's body is emitted at most twice: in a loop over the whole steps, and for the remainder.
        """
        end = length - length % step
        if end:
            with self.loop(0, end, step) as start:
                yield start, step
        if end < length:
            yield self.index(end), length - end

    def tiles(self, start: Operand, stop: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Covers a range that is known only at run time with (start, size) pairs.

        The caller's body is emitted in one loop for each size. The last size must divide what is left.
        """
        for size in sizes:
            end = stop - (stop - start) % size
            with self.loop(start, end, size) as first:
                yield first, size
            start = end


def _join(items: Sequence[Value | Type]) -> str:
    return ", ".join(map(str, items))
