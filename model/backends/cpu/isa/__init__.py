"""Instruction sets. Kernels are written once, against the few vector operations that each one supplies."""

import ctypes
import platform

import llvmlite.binding as llvm

from octavo.model.backends.cpu.isa.avx2 import AVX2
from octavo.model.backends.cpu.isa.avx512 import AVX512, AVX512_VNNI
from octavo.model.backends.cpu.isa.i8mm import I8MM
from octavo.model.backends.cpu.isa.instruction_set import InstructionSet
from octavo.model.backends.cpu.isa.neon import NEON
from octavo.model.backends.cpu.isa.portable import PORTABLE
from octavo.model.backends.cpu.isa.vnni import AVX_VNNI

INSTRUCTION_SETS = (AVX512_VNNI, AVX512, AVX_VNNI, AVX2, I8MM, NEON, PORTABLE)  # fastest first

# Linux's names for the two words of the CPU's feature bits, and for Arm's byte products among them.
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20
_AT_HWCAP2 = 26
_HWCAP2_I8MM = 1 << 13


def supported() -> list[InstructionSet]:
    """Lists the instruction sets that this machine can run, fastest first. The portable one is last."""
    features = _host_features()
    return [isa for isa in INSTRUCTION_SETS if features.issuperset(isa.features)]


def _host_features() -> set[str]:
    if platform.machine() in ("aarch64", "arm64"):  # where LLVM does not report the dot product
        return set(_arm_features())
    try:
        return {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot tell on this platform
        return set()


def _arm_features() -> tuple[str, ...]:
    if platform.system() == "Darwin":  # every Mac has the dot product
        return NEON.features
    if platform.system() != "Linux":
        return ()
    getauxval = ctypes.CDLL(None).getauxval
    if not getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP:
        return ()
    return I8MM.features if getauxval(_AT_HWCAP2) & _HWCAP2_I8MM else NEON.features


__all__ = ["INSTRUCTION_SETS", "PORTABLE", "InstructionSet", "supported"]
