"""x86-64's products of 16-bit integers, of which an instruction does twice as many as it does of floats."""

from octavo.model.backends.cpu.isa import native
from octavo.model.backends.cpu.llvm.emit import Value
from octavo.model.backends.cpu.llvm.ir import I16


def add_products_avx2(total: Value, a: Value, b: Value) -> Value:
    products = total.f.intrinsic("llvm.x86.avx2.pmadd.wd", total.type, a.view(I16), b.view(I16))
    return native.pin(total + products, "x")


def add_products_vnni(total: Value, a: Value, b: Value) -> Value:
    total = total.f.intrinsic(f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}", total.type, total, a, b)
    return native.pin(total, "v" if total.lanes == 16 else "x")
