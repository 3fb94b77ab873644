"""Plans of an op or two, and how a back end is held to the reference on them."""

from contextlib import closing

import numpy as np

from octavo.model.backends.cpu import CpuBackend, isa
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.plan.batch import Capacity, Chunk
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F32
from tests.support.backends import GuardedMemory
from tests.support.gpus import on_gpu
from tests.support.tiny import seeded

VOCABULARY = 37
# Rows that fill no tile, a sequence that crosses a block of keys, pages out of order, and a second step.
PAGES = [[3, 14, 0, 7, 9, 1, 12, 5, 10, 4], [13], [2, 15]]
STEPS = [[(0, 0, 139), (1, 0, 1), (2, 0, 17)], [(0, 139, 1), (1, 1, 2), (2, 17, 7)], [(0, 140, 1)]]
STEPS += [[(1, 3, 7)], [(1, 10, 3)]]  # few enough rows for weights to be read as they lie
CAPACITY = Capacity(tokens=157, outputs=157, sequences=3, context=160, pages=16, states=3)


def tensor(values, kind=F32):
    raw = kind.encode(np.atleast_2d(values).astype(np.float32))
    return Tensor("tensor", kind, values.shape, lambda start, stop: raw[start:stop])


def normal(name, *shape):
    return seeded(name).standard_normal(shape)


def stored(name, kind, rows, columns):
    """Any bits at all where the type has integers, so that extreme values and signs occur."""
    blocks = np.frombuffer(seeded(name).bytes(kind.nbytes(rows * columns)), kind.block).copy()
    for field in kind.block.names:
        values = normal(name + field, *blocks[field].shape).astype(np.float32)
        if kind.name == "BF16":
            blocks[field] = values.view(np.uint32) >> 16
        elif kind.block[field].base.kind == "f":
            blocks[field] = values
        elif field == "e":  # an exponent, on both sides of the largest signed byte
            blocks[field] = 128 + 2 * values
    raw = blocks.view(np.uint8).reshape(rows, -1)
    return Tensor(name, kind, (rows, columns), lambda start, stop: raw[start:stop])


def rows(b, name, width, scale=1.0):
    return b.embed(tensor(normal(name, VOCABULARY, width) * scale))


def rows_exact_in_int8(b, width):
    """Rows that the integer kernels' rounding leaves as they are."""
    inputs = seeded("x").randint(-63, 64, (VOCABULARY, width))
    inputs[:3] = [[63], [-63], [0]]
    for column, value in ((0, 127), (1, 126), (4, 0), (5, 0)):  # the largest input, and the largest four
        inputs[:, column::32] = value
    inputs[:, :8] *= seeded("signs").choice([-1, 1], (VOCABULARY, 1))
    return b.embed(tensor(inputs * 2.0 ** seeded("scales").randint(-2, 2, (VOCABULARY, 1))))


def run(backend):
    outputs = []
    with closing(backend):
        for step in STEPS:
            tokens = seeded(str(step)).randint(0, VOCABULARY, 160).tolist()
            chunks = [
                Chunk(tokens[at : at + n], at, PAGES[sequence], n, state=sequence) for sequence, at, n in step
            ]
            outputs.append(backend.forward(chunks).copy())
    return np.concatenate(outputs)


def compare(b, target, tolerance=1e-5, kv_type="f16"):
    """`target` is an instruction set, whose buffers are guarded, or makes a GPU."""
    plan = b.finish(CAPACITY.context).with_kv_type(kv_type)
    memory = GuardedMemory()
    if isinstance(target, isa.InstructionSet):
        backend = CpuBackend(plan, CAPACITY, 2, target, memory)
    else:
        backend = on_gpu(plan, CAPACITY, target())
    expected = run(ReferenceBackend(plan, CAPACITY))
    actual = run(backend)
    assert memory.intact()
    finite = np.isfinite(expected)
    assert np.array_equal(np.isfinite(actual), finite)
    errors = np.abs(actual[finite] - expected[finite]) / np.abs(expected[finite]).max()
    if kv_type == "int8":  # in a few heads, a prob halfway between two bytes is rounded the other way
        assert errors.max() <= 0.01  # two or three steps of a byte, as equal keys go together
        assert np.quantile(errors, 0.95) <= tolerance
    else:
        assert errors.max() <= tolerance
    return actual
