"""Operations that LLVM spells the same for every CPU that has an instruction for them."""

from llvmlite import ir

from octavo.model.backends.cpu.emit import F32, I16, Value, vector


def fused_multiply_add(a: Value, b: Value, c: Value) -> Value:
    return a.f.intrinsic(f"llvm.fma.v{a.lanes}f32", a.type, a, b, c)


def from_half(bits: Value) -> Value:
    half = bits.f.builder.bitcast(bits.raw, vector(ir.HalfType(), bits.lanes))
    return Value(bits.f, bits.f.builder.fpext(half, vector(F32, bits.lanes)))


def to_half(value: Value) -> Value:
    half = value.f.builder.fptrunc(value.raw, vector(ir.HalfType(), value.lanes))
    return Value(value.f, value.f.builder.bitcast(half, vector(I16, value.lanes)))


def shuffle_bytes(intrinsic: str, table: list[int], indices: Value) -> Value:
    """The instruction looks within each 16 bytes of a vector, so each gets a copy of the table."""
    tables = indices.f.constant(indices.type, table * (indices.lanes // 16))
    return indices.f.intrinsic(intrinsic, indices.type, tables, indices)


def pin(value: Value, constraint: str) -> Value:
    """Stops LLVM from reordering a chain of integer operations, which makes it spill registers."""
    signature = ir.FunctionType(value.type, [value.type])
    return Value(value.f, value.f.builder.asm(signature, "", f"={constraint},0", [value.raw], True))
