"""Turns a module of emitted functions into machine code in this process."""

import ctypes
from collections.abc import Callable

import llvmlite.binding as llvm
from llvmlite import ir

from octavo.model.backends.cpu.isa import InstructionSet


class MachineCode:
    """Addresses and callables are valid while this object lives."""

    def __init__(self, module: ir.Module, isa: InstructionSet) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        # The target is the instruction set and not the host's model, so what was tested is what runs.
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=isa.llvm_cpu, features=",".join(f"+{name}" for name in isa.features), opt=3, jit=True
        )
        parsed = llvm.parse_assembly(str(module), llvm.create_context())
        parsed.verify()
        # Kernels are vectorized and unrolled as written, so a few clean-up passes are all that pays.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
        self._engine = llvm.create_mcjit_compiler(parsed, machine)
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))

    def function(self, name: str, parameters: int) -> Callable[..., None]:
        """Calls release the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameters)(self.address(name))
