"""Runs the cpu back end's code for 64-bit Arm under qemu-user, on memory that is shared with this process."""

import math
import mmap
import shutil
import struct
import subprocess
from contextlib import ExitStack, contextmanager

import llvmlite.binding as llvm
import numpy as np

from octavo.model.backends.cpu.llvm import jit
from octavo.model.backends.cpu.runtime import dispatch

TRIPLE = "aarch64-linux-gnu"
MISSING = [tool for tool in ("qemu-aarch64", f"{TRIPLE}-gcc") if not shutil.which(tool)]
SIZE = 1 << 28

# Maps the memory where the test has it, and then makes each call that it reads: an address and three numbers.
RUNNER = """
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
int main(int count, char **words) {
    void *at = (void *)atol(words[2]);
    int file = open(words[1], O_RDWR);
    if (mmap(at, atol(words[3]), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != at) return 1;
    for (long call[4]; read(0, call, sizeof call) == sizeof call; write(1, "", 1))
        ((void (*)(long, long, long))call[0])(call[1], call[2], call[3]);
}
"""


class SharedMemory:
    """Marked bytes lie between the arrays, so that an overrun shows."""

    def __init__(self, path):
        self.path = path
        self._used = 0
        self._margins = []
        with path.open("w+b") as file:
            file.truncate(SIZE)
            self.bytes = np.frombuffer(mmap.mmap(file.fileno(), SIZE), np.uint8)

    def zeros(self, shape, dtype):
        start = self._used
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._used += size + 256 + -size % 64
        self._margins.append(self.bytes[start + size : self._used])
        self._margins[-1][:] = 0xFF
        return self.bytes[start : start + size].view(dtype).reshape(shape)

    def intact(self):
        return all((margin == 0xFF).all() for margin in self._margins)


class _EmulatedCode:
    def __init__(self, module, isa, folder, memory, stack):
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = jit.target_machine(isa, TRIPLE, codemodel="small")
        (folder / "kernels.o").write_bytes(machine.emit_object(jit.optimized(module, machine)))
        (folder / "runner.c").write_text(RUNNER)
        subprocess.run([f"{TRIPLE}-gcc", "-static", "runner.c", "kernels.o"], cwd=folder, check=True)
        symbols = subprocess.check_output([f"{TRIPLE}-nm", "--defined-only", "a.out"], cwd=folder, text=True)
        self._addresses = {name: int(at, 16) for at, _, name in map(str.split, symbols.splitlines())}
        command = ["qemu-aarch64", folder / "a.out", memory.path, str(memory.bytes.ctypes.data), str(SIZE)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = stack.enter_context(subprocess.Popen(command, **pipes))

    def address(self, name):
        return self._addresses[name]

    def function(self, name, parameters):
        def call(*arguments):
            self._process.stdin.write(struct.pack("4q", self.address(name), *arguments))
            assert self._process.stdout.read(1), "the emulated code crashed"

        return call if name == "lead" else lambda *_: None  # the leader takes the jobs of idle workers


@contextmanager
def emulating(folder, monkeypatch):
    """Gives the memory that a back end must use."""
    with ExitStack() as stack:
        memory = SharedMemory(folder / "memory")
        programs = []

        def compile_kernels(module, isa):
            dispatch.emit_dispatch(module)  # which must be in the same process
            programs.append(_EmulatedCode(module, isa, folder, memory, stack))
            return programs[-1]

        runtime = "octavo.model.backends.cpu.runtime"
        monkeypatch.setattr(f"{runtime}.executable.MachineCode", compile_kernels)
        monkeypatch.setattr(f"{runtime}.compute_threads.MachineCode", lambda *_: programs[-1])
        monkeypatch.setattr("octavo.model.backends.cpu.CompiledSoftmax", lambda *_: None)
        monkeypatch.setattr("platform.machine", lambda: "aarch64")
        yield memory
