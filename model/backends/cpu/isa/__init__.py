"""Instruction sets. Kernels are written once, against the few vector operations that each one supplies."""

import llvmlite.binding as llvm

from octavo.model.backends.cpu.isa.avx2 import AVX2
from octavo.model.backends.cpu.isa.avx512 import AVX512, AVX512_VNNI
from octavo.model.backends.cpu.isa.instruction_set import InstructionSet
from octavo.model.backends.cpu.isa.portable import PORTABLE
from octavo.model.backends.cpu.isa.vnni import AVX_VNNI

INSTRUCTION_SETS = (AVX512_VNNI, AVX_VNNI, AVX512, AVX2, PORTABLE)  # fastest first


def supported() -> list[InstructionSet]:
    """Those that this machine can run, fastest first. The portable one is always among them."""
    try:
        host = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on this platform
        host = {}
    return [isa for isa in INSTRUCTION_SETS if all(host.get(feature) for feature in isa.features)]


__all__ = ["INSTRUCTION_SETS", "InstructionSet", "supported"]
