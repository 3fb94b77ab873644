"""Sampling's passes over the vocabulary, compiled. In NumPy they take a tenth of a small model's step."""

import ctypes

import numpy as np

from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32, Module, vector
from octavo.model.backends.cpu.llvm.jit import MachineCode
from octavo.model.backends.softmax import BLOCK, Softmax
from octavo.model.weights.types import Floats


class CompiledSoftmax(Softmax):
    """For rows of one width, and one thread at a time. The sums are valid until the next `weigh`."""

    def __init__(self, width: int, isa: InstructionSet) -> None:
        module = Module()
        for emit in (_weigh, _mass_before):
            kernel = Kernel(module, emit.__name__, isa)
            emit(kernel, width)
            kernel.finish()
        self._code, self._width = MachineCode(module, isa), width
        # These keep the GIL. They are over sooner than another thread would give it back.
        signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self._weigh, self._mass_before = (
            signature(self._code.address(f.__name__)) for f in (_weigh, _mass_before)
        )
        self._numbers = (ctypes.c_float * (2 + -(-width // BLOCK)))()  # two that go in or out, then the sums
        self._sums: Floats = np.ctypeslib.as_array(self._numbers)[2:]

    def weigh(self, logits: Floats, peak: float, scale: float) -> Floats:
        self._numbers[:2] = [peak, scale]
        self._weigh(self._numbers, self._address(logits))
        return self._sums

    def mass_before(self, weights: Floats, token: int) -> float:
        self._numbers[:2] = [weights.item(token), token]  # exact, as no vocabulary has 2**24 tokens
        self._mass_before(self._numbers, self._address(weights))
        return float(self._numbers[0])

    def _address(self, row: Floats) -> int:
        assert row.nbytes == 4 * self._width
        return ctypes.addressof(ctypes.c_char.from_buffer(row.data))  # refuses strided and read-only rows


def _weigh(k: Kernel, width: int) -> None:
    numbers, logits = (Pointer(address, F32) for address in k.parameters)
    peak, scale = numbers.broadcast(k.lanes), (numbers + 1).broadcast(k.lanes)
    for start, size in k.spans(width, BLOCK):
        total = Variable(k.floats(0))
        for at, n in k.vectors(size):
            weights = k.bounded_exp((k.load(logits + start + at, n) - peak) * scale).resized(n)
            (logits + start + at).store(weights)
            total.set(total.get() + weights.resized(k.lanes))
        (numbers + 2 + start // BLOCK).store(total.get().sum().lane())


def _mass_before(k: Kernel, width: int) -> None:
    numbers, weights = (Pointer(address, F32) for address in k.parameters)
    weight, token = numbers.broadcast(k.lanes), (numbers + 1).broadcast(k.lanes)
    lane_numbers, mass = k.constant(vector(I32, k.lanes), list(range(k.lanes))), Variable(k.floats(0))
    for start, size in k.spans(width, BLOCK):
        total = Variable(k.floats(0))  # by blocks, so that small weights are not rounded away
        for at, n in k.vectors(size):
            others = k.load(weights + start + at, n)
            is_earlier = (lane_numbers + (start + at).to(I32).splat(k.lanes)).to(F32) < token
            total.set(total.get() + others.where((others > weight) | (others.equals(weight) & is_earlier), 0))
        mass.set(mass.get() + total.get())
    numbers.store(mass.get().sum().lane())
