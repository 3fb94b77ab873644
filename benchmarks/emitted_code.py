"""Shows the code that the cpu back end emits for a model.

    python benchmarks/emitted_code.py MODEL                    # the phases, and the kernels that each calls
    python benchmarks/emitted_code.py MODEL KERNEL             # one kernel's LLVM IR, as it is emitted
    python benchmarks/emitted_code.py MODEL KERNEL --assembly  # its machine code

Nothing is run, so the instruction set need not be one that this machine has.
"""

import argparse

import llvmlite.binding as llvm

from octavo.model.backends.cpu.isa import INSTRUCTION_SETS, InstructionSet, supported
from octavo.model.backends.cpu.llvm import jit
from octavo.model.backends.cpu.llvm.ir import Module
from octavo.model.backends.cpu.lowering import lower
from octavo.model.backends.cpu.lowering.builder import ProgramBuilder
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.backends.cpu.runtime.memory import Arena
from octavo.model.backends.cpu.runtime.program import Program
from octavo.model.backends.cpu.weights import Weights
from octavo.model.backends.host_caches import HostCaches
from octavo.model.loader import load_model
from octavo.model.plan.batch import Capacity
from octavo.model.plan.passes.select_rows import select_rows_early

# No kernel's code depends on it.
CAPACITY = Capacity(tokens=1, outputs=1, sequences=1, context=1, pages=1, states=1)


def program_for(model: str, quantization: str, isa: InstructionSet) -> Program:
    plan = select_rows_early(load_model(model, quantization, kv_type="auto").plan)
    memory = Arena()
    inputs = Inputs(CAPACITY, 1, memory)
    builder = ProgramBuilder(CAPACITY, inputs, Weights(isa, memory), HostCaches(CAPACITY), memory)
    return lower(plan, builder, link=None)


def print_phases(program: Program) -> None:
    names = {call.specialization: name for name, call in program.kernels().items()}
    for number, phase in enumerate(program.phases):
        print(f"{number:3}", *(names[call.specialization] for call in phase.calls))


def assembly(module: Module, isa: InstructionSet) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    if isa in supported():
        triple = llvm.get_process_triple()
    else:
        triple = "aarch64-linux-gnu" if "neon" in isa.features else "x86_64-linux-gnu"
    machine = jit.target_machine(isa, triple, jit=True)
    return machine.emit_assembly(jit.optimized(module, machine))


def main() -> None:
    instruction_sets = {each.name: each for each in INSTRUCTION_SETS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("kernel", nargs="?")
    parser.add_argument("--assembly", action="store_true")
    parser.add_argument("--instruction-set", choices=instruction_sets, default=supported()[0].name)
    parser.add_argument("--quantization", default="auto")
    arguments = parser.parse_args()

    isa = instruction_sets[arguments.instruction_set]
    program = program_for(arguments.model, arguments.quantization, isa)
    if arguments.kernel is None:
        print_phases(program)
        return
    kernels = program.kernels()
    if arguments.kernel not in kernels:
        parser.error(f"this model's kernels are {', '.join(kernels)}")
    module = Module()
    kernels[arguments.kernel].emit_into(module, arguments.kernel, isa)
    print(assembly(module, isa) if arguments.assembly else module)


if __name__ == "__main__":
    main()
