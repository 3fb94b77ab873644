"""Instruction sets. Kernels are written once, against the few vector operations that each one supplies."""

import ctypes
import platform

import llvmlite.binding as llvm

from octavo.model.backends.cpu.isa.avx2 import AVX2
from octavo.model.backends.cpu.isa.avx512 import AVX512, AVX512_VNNI
from octavo.model.backends.cpu.isa.instruction_set import InstructionSet
from octavo.model.backends.cpu.isa.neon import NEON
from octavo.model.backends.cpu.isa.portable import PORTABLE
from octavo.model.backends.cpu.isa.vnni import AVX_VNNI

INSTRUCTION_SETS = (AVX512_VNNI, AVX512, AVX_VNNI, AVX2, NEON, PORTABLE)  # fastest first

# Linux's names for the CPU's feature bits, and for Arm's dot product among them.
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


def supported() -> list[InstructionSet]:
    """Lists the instruction sets that this machine can run, fastest first. The portable one is last."""
    features = _host_features()
    return [isa for isa in INSTRUCTION_SETS if features.issuperset(isa.features)]


def _host_features() -> set[str]:
    if platform.machine() in ("aarch64", "arm64"):  # where LLVM does not report the dot product
        has_dot_product = platform.system() == "Darwin" or (
            platform.system() == "Linux" and ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP
        )
        return set(NEON.features if has_dot_product else ())
    try:
        return {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot tell on this platform
        return set()


__all__ = ["INSTRUCTION_SETS", "PORTABLE", "InstructionSet", "supported"]
