"""Turns a module of emitted functions into machine code in this process."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Protocol

import llvmlite.binding as llvm

from octavo.model.backends.cpu.llvm.ir import Module


class Target(Protocol):
    """The part of an instruction set that LLVM needs."""

    @property
    def llvm_cpu(self) -> str: ...

    @property
    def features(self) -> tuple[str, ...]: ...


class MachineCode:
    """A compiled module. Its addresses and callables are valid while this object lives."""

    def __init__(self, module: Module, isa: Target) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        machine = target_machine(isa, llvm.get_process_triple(), jit=True)
        self._engine = llvm.create_mcjit_compiler(optimized(module, machine), machine)
        self._engine.finalize_object()
        # As part of a garbage cycle, the engine could be freed after the LLVM context that it needs.
        weakref.finalize(self, self._engine.close).atexit = False

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def function(self, name: str, parameters: int) -> Callable[..., None]:
        """Wraps an emitted function for Python. Calls to it release the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameters)(self.address(name))


def target_machine(isa: Target, triple: str, **options: object) -> llvm.TargetMachine:
    """Targets the instruction set and not the host's CPU model, so that what was tested is what runs."""
    features = ",".join(f"+{name}" for name in isa.features)
    return llvm.Target.from_triple(triple).create_target_machine(isa.llvm_cpu, features, opt=3, **options)


def optimized(module: Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Parses, verifies and optimizes a module."""
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.verify()
    # Kernels are vectorized and unrolled as written, so a few clean-up passes are all that pays.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return parsed
