"""Runs a plan on a back end with no scheduler."""

import ctypes
import math
import mmap
from contextlib import closing
from dataclasses import replace

import numpy as np

from octavo.model.backends.cpu import isa
from octavo.model.backends.cpu.isa.avx512 import AVX512_VNNI
from octavo.model.batch import Capacity, Chunk, pages_for
from octavo.model.loader import start_backend


def _unsigned_dot(steps, largest):
    sums = None
    for weights, inputs, quad in steps:
        sums = sums or [[panel.like(0) for _ in inputs] for panel in weights]
        for t, source in enumerate(inputs):
            for shift in range(0, 32, 8):
                signed = ((source + quad).broadcast(16) << 24 - shift).signed_shift(24)
                for p, panel in enumerate(weights):
                    sums[p][t] += (panel >> shift & 255) * signed
    return sums


# AVX-512's lanes and weight layout in this machine's own instructions, so that any machine tests those.
_HOST = {
    name: getattr(isa.supported()[0], name)
    for name in ("llvm_cpu", "features", "multiply_add", "from_half", "to_half")
}
WIDE = replace(
    AVX512_VNNI,
    name="16 lanes",
    dot=_unsigned_dot,
    look_up=isa.INSTRUCTION_SETS[-1].look_up,
    tiles={2: 2, 1: 2},
    **_HOST,
)
INSTRUCTION_SETS = isa.supported() + [WIDE] * (AVX512_VNNI not in isa.supported())


class GuardedMemory:
    """Each array ends where a forbidden page begins, and follows marked bytes. So an overrun shows."""

    def __init__(self):
        self._margins = []

    def zeros(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        end = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0) == 0
        self._margins.append(memory[: end - size])
        self._margins[-1][:] = 0xFF  # NaN in every float type, so a stray read shows too
        return memory[end - size : end].view(dtype).reshape(shape)

    def intact(self):
        return all((margin == 0xFF).all() for margin in self._margins)


def one_sequence(length):
    return Capacity(tokens=length, outputs=length, sequences=1, context=length, pages=pages_for(length))


def all_logits(plan, tokens, backend="numpy"):
    """Or an encoder's hidden states."""
    capacity = one_sequence(len(tokens))
    with closing(start_backend(backend, plan, capacity, threads=2)) as started:
        logits = started.forward([Chunk(tokens, 0, range(capacity.pages), len(tokens))])
        return (logits if plan.causal else started.hidden()).copy()


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
