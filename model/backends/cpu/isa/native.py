"""Operations that LLVM spells the same for every CPU that has an instruction for them."""

from octavo.model.backends.cpu.llvm.emit import Value
from octavo.model.backends.cpu.llvm.ir import F16, F32, I16


def fused_multiply_add(a: Value, b: Value, c: Value) -> Value:
    return a.f.intrinsic(f"llvm.fma.v{a.lanes}f32", a.type, a, b, c)


def from_half(bits: Value) -> Value:
    return bits.view(F16).to(F32)


def to_half(value: Value) -> Value:
    return value.to(F16).view(I16)


def shuffle_bytes(intrinsic: str, table: list[int], indices: Value) -> Value:
    """Looks bytes up in a table. The instruction works within each 16 bytes, so each gets a copy of it."""
    tables = indices.f.constant(indices.type, table * (indices.lanes // 16))
    return indices.f.intrinsic(intrinsic, indices.type, tables, indices)


def pin(value: Value, constraint: str) -> Value:
    """Stops LLVM from reordering a chain of integer operations, which makes it spill registers."""
    return value.f.instruction(value.type, f'call {value.type} asm sideeffect "", "={constraint},0"({value})')
