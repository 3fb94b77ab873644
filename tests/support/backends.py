"""Runs a plan on a back end with no scheduler."""

import ctypes
import math
import mmap
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from octavo.model.backends.cpu import isa
from octavo.model.backends.cpu.isa.avx512 import AVX512_VNNI
from octavo.model.backends.cpu.isa.instruction_set import SIGNED
from octavo.model.loader import load_model, start_backend
from octavo.model.plan.batch import RELEASED, Capacity, Chunk, first_window_page, pages_for
from octavo.model.plan.caches import KvCache
from tests.golden.cases import CASES
from tests.support import tiny

# The largest error that a logit may have, as a share of the logits' spread.
FLOAT_ERROR = 2e-5  # with keys and values in float32, so that only the order of sums differs
HALF_CACHE_ERROR = 0.005  # with them in float16. That would hide a wrong GELU or epsilon.


def _unsigned_dot(steps, largest):
    """Mimics VNNI by the host's dot, a piece at a time. Bytes above 127 become signed, less 128."""
    host = isa.supported()[0]
    steps = list(steps)
    pieces = []
    flips = largest == 255 and host.signed_weights
    sign_bits = 0x80808080 if flips else 0
    for lanes in (range(at, at + host.lanes) for at in range(0, 16, host.lanes)):
        narrow = [s._replace(weights=[w.shuffle(lanes) ^ sign_bits for w in s.weights]) for s in steps]
        sums = host.dot(narrow, SIGNED if flips else largest)
        if flips:
            (ones,) = host.dot([s._replace(weights=[s.weights[0].like(0x01010101)]) for s in narrow], 1)
            sums = [[total + (one << 7) for total, one in zip(row, ones, strict=True)] for row in sums]
        pieces.append(sums)
    return [[_joined(cell) for cell in zip(*rows, strict=True)] for rows in zip(*pieces, strict=True)]


def _dot_of_unsigned_inputs(sums, steps):
    host = isa.supported()[0]
    steps = list(steps)
    pieces = []
    for lanes in (range(at, at + host.lanes) for at in range(0, 16, host.lanes)):
        narrow = [s._replace(weights=[w.shuffle(lanes) for w in s.weights]) for s in steps]
        pieces.append(host.unsigned_dot([[total.shuffle(lanes) for total in row] for row in sums], narrow))
    return [[_joined(cell) for cell in zip(*rows, strict=True)] for rows in zip(*pieces, strict=True)]


def _look_up(table, indices):
    host = isa.supported()[0]
    size = 4 * host.lanes
    return _joined([host.look_up(table, indices.shuffle(range(at, at + size))) for at in range(0, 64, size)])


def _joined(parts):
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


# AVX-512's lanes and weight layout in this machine's own instructions, so that any machine tests those.
_HOST = {
    name: getattr(isa.supported()[0], name)
    for name in ("llvm_cpu", "features", "multiply_add", "from_half", "to_half")
}
WIDE = replace(
    AVX512_VNNI,
    name="16 lanes",
    dot=_unsigned_dot,
    unsigned_dot=_dot_of_unsigned_inputs,
    look_up=_look_up,
    add_int16_products=None,
    tiles={2: 2, 1: 2},
    **_HOST,
)
INSTRUCTION_SETS = isa.supported() if AVX512_VNNI in isa.supported() else [*isa.supported(), WIDE]


class GuardedMemory:
    """Allocates each array between marked bytes and a forbidden page, so that an overrun shows."""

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
    return Capacity(
        tokens=length, outputs=length, sequences=1, context=length, pages=pages_for(length), states=1
    )


def all_logits(plan, tokens, backend="numpy"):
    """Returns the logits of every token, or an encoder's hidden states."""
    capacity = one_sequence(len(tokens))
    with closing(start_backend(backend, plan, capacity, threads=2)) as started:
        logits = started.forward([Chunk(tokens, 0, range(capacity.pages), len(tokens))])
        return (logits if plan.causal else started.hidden()).copy()


def chunked_logits(plan, tokens, backend="numpy", ends=(19, 20, 37), *, hidden=False):
    """Returns a decoder's logits, or its `hidden` states, from several chunks, as a scheduler would run them.

    The pages are out of order, each that a window has left is released, and the state changes its slot.
    """
    windows = [cache.window for cache in plan.caches if isinstance(cache, KvCache) and cache.window]
    window = max(windows) if windows and backend != "webgpu" else None
    pages = list(reversed(range(pages_for(len(tokens)))))
    capacity = replace(one_sequence(len(tokens)), window=window, window_pages=len(pages), states=2)
    logits = []
    with closing(start_backend(backend, plan, capacity, threads=2)) as started:
        for number, (start, end) in enumerate(pairwise([0, *ends, len(tokens)])):
            released = first_window_page(start, window) if window else 0
            chunk = Chunk(
                tokens[start:end],
                start,
                pages,
                end - start,
                window_pages=[RELEASED] * released + sorted(pages)[released:],
                state=number % 2,
                saves=[(end, 1 - number % 2)],
            )
            output = started.forward([chunk])
            logits.append((started.hidden() if hidden else output).copy())
    return np.concatenate(logits)


def logit_error(path, case, backend="numpy", kv_type="f32", tokenizer=None):
    """Returns a small random model's largest difference from transformers, as a share of the spread."""
    expected = tiny.expected(case)
    plan = load_model(str(path), "none", tokenizer=tokenizer, kv_type=kv_type).plan
    # A reranker has an LM head, but its record is of hidden states.
    run = partial(chunked_logits, hidden=not CASES[case].generates) if plan.causal else all_logits
    return np.abs(run(plan, tiny.tokens(50), backend)[:, ::10] - expected).max() / expected.std()


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
