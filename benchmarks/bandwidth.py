"""Measures the share of the memory bandwidth that one user's decode step reaches.

    python benchmarks/bandwidth.py MODEL [--threads N]

The ceiling is a compiled loop that only reads memory: half a gigabyte for each thread, as four streams.
The loop and the model take turns.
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

STREAMS = 4
STREAM_WORDS = 1 << 25  # of 32 bits
ROUNDS = 9
DECODE_STEPS = 16


def compile_read_loop() -> MachineCode:
    """Compiles `read`, which XORs all the streams together and stores the result so that no load is dead."""
    module = Module()
    f = Function(module, "read", 1)
    words = Pointer(f.parameters[0], I32)
    total = Variable(f.constant(vector(I32, 16), 0))
    with f.loop(0, STREAM_WORDS, 16) as offset:
        for stream in range(STREAMS):
            total.set(total.get() ^ (words + offset + stream * STREAM_WORDS).load(16))
    words.store(total.get())
    f.finish()
    return MachineCode(module, supported()[0])


def main(model: str, threads: int) -> None:
    code = compile_read_loop()
    memory = Arena().zeros((threads, STREAMS * STREAM_WORDS), np.int32)
    memory[...] = 1  # untouched pages would all be the one page of zeros
    decode_rates = []
    loop_rates = []
    with (
        closing(start_runtime(model, EngineSettings(threads=threads))) as runtime,
        ThreadPoolExecutor(threads) as pool,
    ):
        weight_bytes = sum(op.weight.nbytes for op in runtime.model.plan.ops if isinstance(op, Linear))
        for _ in range(ROUNDS):
            started = time.perf_counter()
            list(pool.map(code.function("read", 1), [row.ctypes.data for row in memory]))
            loop_rates.append(memory.nbytes / (time.perf_counter() - started))

            started = time.perf_counter()
            for position in range(DECODE_STEPS):
                runtime.engine.backend.forward([Chunk([5], position, [0], 1)])
            decode_rates.append(DECODE_STEPS * weight_bytes / (time.perf_counter() - started))
            time.sleep(0.05)  # until the back end's threads stop spinning
    share = median(decode / loop for decode, loop in zip(decode_rates, loop_rates, strict=True))
    print(
        f"{median(decode_rates) / 1e9:.1f} GB/s of weights, "
        f"{median(loop_rates) / 1e9:.1f} GB/s at most: {share:.0%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    main(**vars(parser.parse_args()))
