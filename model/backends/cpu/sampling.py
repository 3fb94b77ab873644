"""Sampling's passes over the vocabulary, compiled. In NumPy they take a tenth of a small model's step.

The softmax of attention is in `kernels/attention/softmax.py`.
"""

import ctypes
from collections.abc import Callable

import numpy as np

from octavo.model.backends.cpu.alignment import ceil_div
from octavo.model.backends.cpu.isa import InstructionSet
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, F64, Module
from octavo.model.backends.cpu.llvm.jit import MachineCode
from octavo.model.backends.sampling import BLOCK, LARGEST_FRACTION, Softmax
from octavo.model.weights.types import Floats

_SCALARS = 4  # floats' worth of room for what goes in or out of a function, ahead of the blocks' sums


class CompiledSoftmax(Softmax):
    """`Softmax` for rows of one width, on one thread at a time. Sums last until the next `exponentiate`."""

    def __init__(self, width: int, isa: InstructionSet) -> None:
        module = Module()
        # Python calls these outside a step, so they take two bare addresses and not a job's arguments.
        for emit in (_weigh, _mass_before, _try_draw):
            kernel = Kernel(module, emit.__name__, isa)
            emit(kernel, width)
            kernel.finish()
        self._code = MachineCode(module, isa)
        self._width = width
        # These keep the GIL. They are over sooner than another thread would give it back.
        signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self._weigh = signature(self._code.address(_weigh.__name__))
        self._mass_before = signature(self._code.address(_mass_before.__name__))
        self._try_draw = signature(self._code.address(_try_draw.__name__))
        self._exchange = (ctypes.c_float * (_SCALARS + ceil_div(width, BLOCK)))()
        self._doubles = (ctypes.c_double * 2).from_buffer(self._exchange)
        self._sums: Floats = np.ctypeslib.as_array(self._exchange)[_SCALARS:]

    def exponentiate(self, logits: Floats, peak: float, scale: float) -> Floats:
        self._exchange[:2] = [peak, scale]
        self._weigh(self._exchange, self._address(logits))
        return self._sums

    def mass_before(self, weights: Floats, token: int) -> float:
        self._exchange[:2] = [weights.item(token), token]  # exact, as no vocabulary has 2**24 tokens
        self._mass_before(self._exchange, self._address(weights))
        return float(self._exchange[0])

    def sample(
        self, logits: Floats, peak: float, scale: float, top_p: float, uniform: Callable[[], float]
    ) -> int:
        address = self._address(logits)
        self._exchange[:2] = [peak, scale]
        self._weigh(self._exchange, address)
        while True:
            self._doubles[:] = [uniform(), top_p]
            self._try_draw(self._exchange, address)
            if (token := self._exchange[0]) >= 0:
                return int(token)

    def _address(self, row: Floats) -> int:
        assert row.nbytes == 4 * self._width
        return ctypes.addressof(ctypes.c_char.from_buffer(row.data))  # refuses strided and read-only rows


def _weigh(k: Kernel, width: int) -> None:
    """Overwrites logits with exp((logit - peak) * scale), and sums each block of them.

    Shapes: exchange [peak, scale, two unused, a sum for each block]; logits [width].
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
    """
    exchange, weights = (Pointer(address, F32) for address in k.parameters)
    exchange.store(_sum_likelier(k, weights, width, exchange[0], exchange[1]))


def _try_draw(k: Kernel, width: int) -> None:
    """Does one try of `Softmax.sample`, with the same arithmetic, after `_weigh`.

    Shapes: exchange [a uniform number and top_p in float64, a sum for each block]; weights [width].
        The first float becomes the token, or -1 if that is outside the nucleus.
    """
    exchange, weights = (Pointer(address, F32) for address in k.parameters)
    uniform, top_p = exchange.cast(F64)[0], exchange.cast(F64)[1]
    block, fraction, total = _search(k, exchange + _SCALARS, k.index(ceil_div(width, BLOCK)), uniform)
    start = block * BLOCK
    offset, _, _ = _search(k, weights + start, (k.index(width) - start).min(BLOCK), fraction)
    token = (start + offset).to(F32)
    weight = weights[start + offset]
    nucleus_mass = top_p * total
    exchange.store(token)
    with k.if_((top_p < 1.0) & (total - weight.to(F64) >= nucleus_mass)):
        is_in_nucleus = _sum_likelier(k, weights, width, weight, token).to(F64) < nucleus_mass
        exchange.store(token.where(is_in_nucleus, -1.0))


def _search(k: Kernel, values: Pointer, count: Value, fraction: Value) -> tuple[Value, Value, Value]:
    """Finds the value in which a fraction of the total falls, how far into it, and the total, in float64."""
    total = Variable(k.constant(F64, 0))
    with k.loop(0, count) as at:
        total.set(total.get() + values[at].to(F64))
    target = fraction.min(LARGEST_FRACTION) * total.get()
    index = Variable(k.index(0))
    before = Variable(k.constant(F64, 0))

    def after() -> Value:
        return before.get() + values[index.get()].to(F64)

    with k.while_(lambda: (after() <= target) & (index.get() < count - 1)):
        before.set(after())
        index.set(index.get() + 1)
    return index.get(), (target - before.get()) / (after() - before.get()), total.get()


def _sum_likelier(k: Kernel, weights: Pointer, width: int, weight: Value, token: Value) -> Value:
    """Sums the weights above one token's, and the equal ones before it. Its id is a float.

    Loops: blocks, then vectors. Each block has its own sum, so that small weights are not rounded away.
    """
    weight, token = weight.splat(k.lanes), token.splat(k.lanes)
    mass = Variable(k.floats(0))
    for start, size in k.spans(width, BLOCK):
        total = Variable(k.floats(0))
        for at, count in k.vectors(size):
            others = k.load(weights + start + at, count)
            is_earlier = k.arange(start + at).to(F32) < token
            total.set(total.get() + others.where((others > weight) | (others.equals(weight) & is_earlier), 0))
        mass.set(mass.get() + total.get())
    return mass.get().sum().lane()
