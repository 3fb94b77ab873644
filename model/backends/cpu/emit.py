"""A thin layer over llvmlite: Python that runs once, at load, and leaves machine code behind.

A Python `for` unrolls; `with f.loop(...)` is a loop in the emitted code. There is no fast-math: the order
written is the order run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any  # an llvmlite type
Operand: TypeAlias = "Value | int | float"

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, VOID = ir.FloatType(), ir.VoidType()


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def size_of(element: Type) -> int:
    return 4 if element == F32 else int(element.width) // 8


def _arithmetic(on_int: str, on_float: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        build = getattr(self.f.builder, on_float if self.element == F32 else on_int)
        return Value(self.f, build(self.raw, self.like(other).raw))

    return apply


def _comparison(how: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        build = self.f.builder.fcmp_ordered if self.element == F32 else self.f.builder.icmp_signed
        return Value(self.f, build(how, self.raw, self.like(other).raw))

    return apply


class Value:
    """A scalar or a vector, with Python's operators. A number beside a vector fills every lane."""

    def __init__(self, f: "Function", raw: Any) -> None:
        self.f, self.raw, self.type = f, raw, raw.type
        self.element: Type = getattr(raw.type, "element", raw.type)
        self.lanes: int = getattr(raw.type, "count", 1)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __truediv__ = _arithmetic("sub", "fsub"), _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of indices, which are never negative
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, signed_shift = _arithmetic("shl"), _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the emitted code runs")

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.f.constant(self.type, other)

    def to(self, element: Type, *, signed: bool = True) -> "Value":
        """Converts each lane's value: integers to another width, or to float."""
        if element == F32:
            build = self.f.builder.sitofp
        elif element.width < self.element.width:
            build = self.f.builder.trunc
        else:
            build = self.f.builder.sext if signed else self.f.builder.zext
        is_vector = isinstance(self.type, ir.VectorType)
        return Value(self.f, build(self.raw, vector(element, self.lanes) if is_vector else element))

    def view(self, element: Type) -> "Value":
        """The same bits, as a vector of another element."""
        lanes = self.lanes * size_of(self.element) // size_of(element)
        return Value(self.f, self.f.builder.bitcast(self.raw, vector(element, lanes)))

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        return Value(self.f, self.f.builder.select(condition.raw, self.raw, self.like(otherwise).raw))

    def max(self, other: Operand) -> "Value":
        """A NaN in `self` stays, and one in `other` is passed over. So too for `min`."""
        return self.like(other).where(self < other, self)

    def min(self, other: Operand) -> "Value":
        return self.like(other).where(self > other, self)

    def lane(self, index: Operand = 0) -> "Value":
        return Value(self.f, self.f.builder.extract_element(self.raw, self.f.index(index).raw))

    def splat(self, lanes: int) -> "Value":
        one = self.f.builder.insert_element(ir.Constant(vector(self.type, 1), ir.Undefined), self.raw, I32(0))
        return Value(self.f, one).shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: Operand = 0) -> "Value":
        """Picks lanes by number; those of `other` follow this vector's."""
        mask = ir.Constant(vector(I32, len(order)), list(order))
        return Value(self.f, self.f.builder.shuffle_vector(self.raw, self.like(other).raw, mask))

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

    def __init__(self, address: Value, element: Type) -> None:
        self.f, self.address, self.element = address.f, address, element

    def __add__(self, elements: Operand) -> "Pointer":
        return Pointer(self.address + elements * size_of(self.element), self.element)

    def __getitem__(self, index: Operand) -> Value:
        """One element. An integer is widened, to serve as an index."""
        value = (self + index)._read(self.element)
        return value if self.element == F32 else value.to(I64)

    def cast(self, element: Type) -> "Pointer":
        return Pointer(self.address, element)

    def load(self, lanes: int) -> Value:
        return self._read(vector(self.element, lanes))

    def broadcast(self, lanes: int) -> Value:
        return self._read(self.element).splat(lanes)

    def store(self, value: Value) -> None:
        self.f.builder.store(value.raw, self._raw(value.type), align=1)

    def prefetch(self) -> None:
        """A hint, harmless at any address."""
        read, keep_close, data = (self.f.constant(I32, flag) for flag in (0, 3, 1))
        self.f.intrinsic("llvm.prefetch.p0", VOID, Value(self.f, self._raw()), read, keep_close, data)

    def acquire(self) -> Value:
        return Value(self.f, self.f.builder.load_atomic(self._raw(), "acquire", 8, typ=I64))

    def release(self, value: Operand) -> None:
        self.f.builder.store_atomic(self.f.index(value).raw, self._raw(), "release", 8)

    def atomic_subtract(self, value: Value) -> None:
        self.f.builder.atomic_rmw("sub", self._raw(), value.raw, "acq_rel")

    def compare_and_swap(self, old: Value, new: Value) -> Value:
        """Whether `old` was there, and so was replaced."""
        outcome = self.f.builder.cmpxchg(self._raw(), old.raw, new.raw, "acq_rel", "acquire")
        return Value(self.f, self.f.builder.extract_value(outcome, 1))

    def _raw(self, pointee: Type = I64) -> Any:
        return self.f.builder.inttoptr(self.address.raw, pointee.as_pointer())

    def _read(self, kind: Type) -> Value:
        return Value(self.f, self.f.builder.load(self._raw(kind), align=1, typ=kind))


class Variable:
    """A mutable local. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._f, self._initial = initial.f, initial
        self._slot = initial.f.allocate(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._f, self._f.builder.load(self._slot, typ=self._initial.type))

    def set(self, value: Operand) -> None:
        self._f.builder.store(self._initial.like(value).raw, self._slot)


class Function:
    """Builds one function that takes 64-bit integers and returns nothing."""

    def __init__(self, module: ir.Module, name: str, parameters: int) -> None:
        self._function = ir.Function(module, _signature(parameters), name)
        self._function.attributes.add("noinline")
        self._function.attributes.add("nounwind")
        self._entry, body = self._function.append_basic_block(), self._function.append_basic_block()
        ir.IRBuilder(self._entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.parameters = [Value(self, parameter) for parameter in self._function.args]

    def finish(self) -> None:
        self.builder.ret_void()

    def constant(self, kind: Type, value: float | list[int]) -> Value:
        if isinstance(kind, ir.VectorType) and not isinstance(value, list):
            return Value(self, ir.Constant(kind, [ir.Constant(kind.element, value)] * kind.count))
        return Value(self, ir.Constant(kind, value))

    def index(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def allocate(self, kind: Type) -> Any:
        with self.builder.goto_block(self._entry):
            return self.builder.alloca(kind)

    def scratch(self, element: Type, count: int) -> Pointer:
        """Uninitialized memory on the running thread's stack."""
        slot = self.allocate(ir.ArrayType(element, count))
        slot.align = 64
        return Pointer(Value(self, self.builder.ptrtoint(slot, I64)), element)

    def intrinsic(self, name: str, returns: Type, *arguments: Value) -> Value:
        module, signature = self._function.module, ir.FunctionType(returns, [a.type for a in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.builder.call(function, [a.raw for a in arguments]))

    def call(self, target: "Function | Value | int", *arguments: Operand) -> None:
        """Calls an emitted function, or the native one at an address."""
        if isinstance(target, Function):
            function = target._function
        else:
            function = self.builder.inttoptr(self.index(target).raw, _signature(len(arguments)).as_pointer())
        self.builder.call(function, [self.index(a).raw for a in arguments])

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, done = (self._function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(done)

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


def _signature(parameters: int) -> Type:
    return ir.FunctionType(VOID, [I64] * parameters)
