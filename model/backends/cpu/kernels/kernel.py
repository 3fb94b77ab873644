"""The calling convention of kernels, and the vector math that they share."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.cpu.llvm.emit import Function, Operand, Pointer, Value
from octavo.model.backends.cpu.llvm.ir import F32, I8, I32, I64, Module, Type, vector

ARGUMENT_WORDS = 3  # an array's address, the bytes from one row to the next, and its length
ROUNDER = 1.5 * 2**23  # adding it rounds a small float to an integer, which then lies in the low bits


class Array(Pointer):
    """A NumPy array, as a kernel sees it. A kernel's signature names one of the subclasses."""

    dtype: ClassVar[np.dtype[Any]]
    llvm_type: ClassVar[Type]

    def __init__(self, words: Pointer) -> None:
        super().__init__(words[0], self.llvm_type)
        self._stride = words[1]
        self.length = words[2]

    def row(self, index: Operand) -> Pointer:
        return Pointer(self.address + self._stride * index, self.element)


class F32Array(Array):
    dtype = np.dtype(np.float32)
    llvm_type = F32


class ByteArray(Array):
    dtype = np.dtype(np.uint8)
    llvm_type = I8


class I32Array(Array):
    dtype = np.dtype(np.int32)
    llvm_type = I32


class I64Array(Array):
    dtype = np.dtype(np.int64)
    llvm_type = I64


class Kernel(Function):
    """Builds `kernel(arguments, job)`, which does one job. Jobs are independent, and run in any order."""

    def __init__(self, module: Module, name: str, isa: InstructionSet) -> None:
        super().__init__(module, name, 2)
        self.isa = isa
        self.lanes = isa.lanes
        self.job = self.parameters[1]
        self._unread_arguments = Pointer(self.parameters[0], I64)

    def next_argument(self, array_type: type[Array]) -> Array:
        """Loads the next array of the arguments. `Call` does this for each that the kernel declares."""
        array = array_type(self._unread_arguments)
        self._unread_arguments += ARGUMENT_WORDS
        return array

    def floats(self, value: float) -> Value:
        """Returns a vector with this constant in every lane."""
        return self.constant(vector(F32, self.lanes), value)

    def arange(self, start: Value) -> Value:
        """Returns the int32 vector start, start + 1, start + 2 and so on."""
        lane_numbers = self.constant(vector(I32, self.lanes), list(range(self.lanes)))
        return lane_numbers + start.to(I32).splat(self.lanes)

    def vectors(self, length: int) -> Iterator[tuple[Value, int]]:
        """Covers `length` elements with (start, count). Only the last count can fall short of a vector."""
        return self.spans(length, self.lanes)

    def load(self, source: Pointer, count: int) -> Value:
        """Reads exactly `count` elements. The other lanes are zero."""
        return source.load(count).resized(self.lanes)

    def store(self, target: Pointer, value: Value, count: int) -> None:
        """Writes exactly `count` elements."""
        target.store(value.resized(count))

    def multiply_add(self, a: Value, b: Operand, c: Operand) -> Value:
        return self.isa.multiply_add(a, a.like(b), a.like(c))

    def sqrt(self, x: Value) -> Value:
        return self.intrinsic(f"llvm.sqrt.v{x.lanes}f32", x.type, x)

    def tanh(self, x: Value) -> Value:
        return self.floats(1) - self.floats(2) / (self.exp(x * 2.0) + 1.0)

    def sigmoid(self, x: Value) -> Value:
        return self.floats(1) / (self.exp(x * -1.0) + 1.0)

    def softplus(self, x: Value) -> Value:
        """Computes log(1 + exp(x)) as max(x, 0) + log(1 + exp(-|x|)), so that small results are accurate."""
        small = self.bounded_exp(x.min(x * -1.0))
        # log(1 + small) is 2 atanh(ratio), whose series is short since the ratio is at most a third.
        ratio = small / (small + 2.0)
        series = self.floats(2 / 15)
        for n in range(13, 0, -2):
            series = self.multiply_add(series, ratio * ratio, 2 / n)
        return self.multiply_add(series, ratio, x.max(0.0))

    def exp(self, x: Value) -> Value:
        """Computes exp(min(x, 60)). Sigmoid and tanh are flat long before that."""
        return self.bounded_exp(x.min(60.0))

    def bounded_exp(self, x: Value) -> Value:
        """Computes exp(x) for x up to 60, to about 3e-7. NaN stays NaN, and exp(0) is exactly 1.

        It gives 0 below -60, so that products with it stay clear of subnormal numbers, which are slow.
        """
        rounded = self.multiply_add(x, math.log2(math.e), ROUNDER)
        power = rounded - ROUNDER
        # rest = x - power * ln 2, with ln 2 in two parts. The first is so short that its product is exact.
        rest = self.multiply_add(power, 0.693359375 - math.log(2), self.multiply_add(power, -0.693359375, x))
        series = self.floats(1 / 720)
        for n in range(5, -1, -1):
            series = self.multiply_add(series, rest, 1 / math.factorial(n))
        two_to_the_power = (rounded.view(I32) + 127 << 23).view(F32)
        return self.floats(0).where(x < -60.0, series * two_to_the_power)
