"""The share of memory bandwidth that one user's decode step reaches.

    python benchmarks/bandwidth.py MODEL [--threads N]

The ceiling is a compiled loop that only reads a gigabyte, over four streams a thread. The two take turns.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import numpy as np

from octavo.model.backends.cpu.isa import supported
from octavo.model.backends.cpu.llvm.emit import Function, Pointer, Variable
from octavo.model.backends.cpu.llvm.ir import I32, Module, vector
from octavo.model.backends.cpu.llvm.jit import MachineCode
from octavo.model.backends.cpu.runtime.memory import Arena
from octavo.model.plan.batch import Chunk
from octavo.model.plan.ops import Linear
from octavo.server.runtime.startup import start_runtime
from octavo.server.settings import EngineSettings

STREAMS, STREAM_WORDS = 4, 1 << 25


def reader() -> MachineCode:
    module = Module()
    f = Function(module, "read", 1)
    words, total = Pointer(f.parameters[0], I32), Variable(f.constant(vector(I32, 16), 0))
    with f.loop(0, STREAM_WORDS, 16) as at:
        for stream in range(STREAMS):
            total.set(total.get() ^ (words + at + stream * STREAM_WORDS).load(16))
    words.store(total.get())
    f.finish()
    return MachineCode(module, supported()[0])


def main(model: str, threads: int) -> None:
    code, memory = reader(), Arena().zeros((threads, STREAMS * STREAM_WORDS), np.int32)
    memory[...] = 1
    with (
        closing(start_runtime(model, EngineSettings(threads=threads))) as runtime,
        ThreadPoolExecutor(threads) as pool,
    ):
        weights, rates = sum(op.weight.nbytes for op in runtime.model.plan.ops if isinstance(op, Linear)), []
        for _ in range(9):
            started = time.perf_counter()
            list(pool.map(code.function("read", 1), [row.ctypes.data for row in memory]))
            middle = time.perf_counter()
            for position in range(16):
                runtime.engine.backend.forward([Chunk([5], position, [0], 1)])
            rates.append((16 * weights / (time.perf_counter() - middle), memory.nbytes / (middle - started)))
            time.sleep(0.05)  # until the helpers sleep
    ours, ceiling = (median(side) / 1e9 for side in zip(*rates, strict=True))
    print(f"{ours:.1f} GB/s of weights, {ceiling:.1f} GB/s at most: {median(a / b for a, b in rates):.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    main(**vars(parser.parse_args()))
