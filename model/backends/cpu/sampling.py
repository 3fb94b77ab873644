"""Sampling's passes over the vocabulary, compiled. In NumPy they take a tenth of a small model's step.

The softmax of attention is in `kernels/attention/softmax.py`.
"""

import ctypes

import numpy as np

from octavo.model.backends.cpu.alignment import ceil_div
from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Variable
from octavo.model.backends.cpu.llvm.ir import F32, Module
from octavo.model.backends.cpu.llvm.jit import MachineCode
from octavo.model.backends.sampling import BLOCK, Softmax
from octavo.model.weights.types import Floats

_SCALARS = 2  # floats that go in or out of a function, ahead of the blocks' sums


class CompiledSoftmax(Softmax):
    """`Softmax` for rows of one width, on one thread at a time. Sums last until the next `exponentiate`."""

    def __init__(self, width: int, isa: InstructionSet) -> None:
        module = Module()
        # Python calls these outside a step, so they take two bare addresses and not a job's arguments.
        for emit in (_weigh, _mass_before):
            kernel = Kernel(module, emit.__name__, isa)
            emit(kernel, width)
            kernel.finish()
        self._code = MachineCode(module, isa)
        self._width = width
        # These keep the GIL. They are over sooner than another thread would give it back.
        signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self._weigh = signature(self._code.address(_weigh.__name__))
        self._mass_before = signature(self._code.address(_mass_before.__name__))
        self._exchange = (ctypes.c_float * (_SCALARS + ceil_div(width, BLOCK)))()
        self._sums: Floats = np.ctypeslib.as_array(self._exchange)[_SCALARS:]

    def exponentiate(self, logits: Floats, peak: float, scale: float) -> Floats:
        self._exchange[:_SCALARS] = [peak, scale]
        self._weigh(self._exchange, self._address(logits))
        return self._sums

    def mass_before(self, weights: Floats, token: int) -> float:
        self._exchange[:_SCALARS] = [weights.item(token), token]  # exact, as no vocabulary has 2**24 tokens
        self._mass_before(self._exchange, self._address(weights))
        return float(self._exchange[0])

    def _address(self, row: Floats) -> int:
        assert row.nbytes == 4 * self._width
        return ctypes.addressof(ctypes.c_char.from_buffer(row.data))  # refuses strided and read-only rows


def _weigh(k: Kernel, width: int) -> None:
    """Overwrites logits with exp((logit - peak) * scale), and sums each block of them.

    Shapes: exchange [peak, scale, a sum for each block]; logits [width].
    Loops: blocks, then vectors.
    """
    exchange, logits = (Pointer(address, F32) for address in k.parameters)
    peak = exchange.broadcast(k.lanes)
    scale = (exchange + 1).broadcast(k.lanes)
    for start, size in k.spans(width, BLOCK):
        total = Variable(k.floats(0))
        for at, count in k.vectors(size):
            weights = k.bounded_exp((k.load(logits + start + at, count) - peak) * scale).resized(count)
            (logits + start + at).store(weights)
            total.set(total.get() + weights.resized(k.lanes))
        (exchange + _SCALARS + start // BLOCK).store(total.get().sum().lane())


def _mass_before(k: Kernel, width: int) -> None:
    """Sums the weights of the tokens that are likelier than one token, or as likely with a lower id.

    Shapes: exchange [the token's weight, its id], and the result replaces the first; weights [width].
    Loops: blocks, then vectors. Each block has its own sum, so that small weights are not rounded away.
    """
    exchange, weights = (Pointer(address, F32) for address in k.parameters)
    weight = exchange.broadcast(k.lanes)
    token = (exchange + 1).broadcast(k.lanes)
    mass = Variable(k.floats(0))
    for start, size in k.spans(width, BLOCK):
        total = Variable(k.floats(0))
        for at, count in k.vectors(size):
            others = k.load(weights + start + at, count)
            is_earlier = k.arange(start + at).to(F32) < token
            total.set(total.get() + others.where((others > weight) | (others.equals(weight) & is_earlier), 0))
        mass.set(mass.get() + total.get())
    exchange.store(mass.get().sum().lane())
