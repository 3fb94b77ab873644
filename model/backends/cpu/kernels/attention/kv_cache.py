"""How keys and values lie in their pages.

The cache is bytes, [pages, KV heads, keys or values, ...]. Keys lie as [head size, slot], so that a lane is
one key, and values as [slot, head size], so that a lane is one element of the output. In q8, float32 scales
follow each, as [groups of elements, slot].
"""

import math
from dataclasses import dataclass
from functools import reduce

from octavo.model.backends.cpu.kernels.kernel import ROUNDER, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I8, I16, I32
from octavo.model.plan.batch import PAGE_SIZE
from octavo.model.plan.kv_types import Q8_GROUP, VALUE_LIMITS, KvType, head_bytes


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int
    kv_type: KvType

    @property
    def group(self) -> int:
        """Query heads that share a KV head."""
        return self.count // self.kv_count

    @property
    def sheet_bytes(self) -> int:
        return PAGE_SIZE * head_bytes(self.kv_type, self.size)


class Sheet:
    """The keys, or the values, of one head in one page."""

    def __init__(self, k: Kernel, heads: Heads, start: Pointer) -> None:
        self._k, self._heads, self.start = k, heads, start
        self._elements = start.cast({"f32": F32, "f16": I16, "q8": I8}[heads.kv_type])
        self._scales = (self._elements + PAGE_SIZE * heads.size).cast(F32)

    @classmethod
    def of_keys(cls, k: Kernel, heads: Heads, cache: Pointer, page: Value, head: Value) -> "Sheet":
        return cls(k, heads, cache + (page * heads.kv_count + head) * (2 * heads.sheet_bytes))

    def of_values(self) -> "Sheet":
        return Sheet(self._k, self._heads, self.start + self._heads.sheet_bytes)

    def keys(self, element: Value, first_slot: int) -> Value:
        """One element of a vector's worth of keys."""
        k = self._k
        loaded = self._widen((self._elements + element * PAGE_SIZE + first_slot).load(k.lanes))
        if self._heads.kv_type == "q8":
            return loaded * self._scale(element, first_slot).load(k.lanes)
        return loaded

    def value(self, slot: Value, first_element: Value, count: int) -> Value:
        k = self._k
        loaded = self._widen(k.load(self._elements + slot * self._heads.size + first_element, count))
        if self._heads.kv_type == "q8":
            return loaded * self._scale(first_element, slot).broadcast(k.lanes)
        return loaded

    def store(self, slot: Value, source: Pointer, is_faulty: Value, *, as_key: bool) -> None:
        k, size = self._k, self._heads.size
        stand_in = k.floats(math.nan if as_key else 0)
        for first, width in k.spans(size, Q8_GROUP):
            parts = [(first + at, min(k.lanes, width - at)) for at in range(0, width, k.lanes)]
            group = [stand_in.where(is_faulty, k.load(source + at, n)) for at, n in parts]
            stored = self._narrow(group, self._scale(first, slot))
            for (at, n), vector in zip(parts, stored, strict=True):
                if as_key:
                    column = self._elements + at * PAGE_SIZE + slot
                    for i in range(n):
                        (column + i * PAGE_SIZE).store(vector.lane(i))
                else:
                    k.store(self._elements + slot * size + at, vector, n)

    def _scale(self, element: Value, slot: Value | int) -> Pointer:
        return self._scales + element // Q8_GROUP * PAGE_SIZE + slot

    def _widen(self, stored: Value) -> Value:
        match self._heads.kv_type:
            case "f16":
                return self._k.isa.from_half(stored)
            case "q8":
                return stored.to(I32).to(F32)
        return stored

    def _narrow(self, group: list[Value], scale: Pointer) -> list[Value]:
        if self._heads.kv_type != "q8":
            return [self._k.isa.to_half(each) for each in group] if self._heads.kv_type == "f16" else group
        peak = reduce(Value.max, map(Value.magnitude, group)).fold(Value.max).view(F32)
        scale.store((peak / 127.0).lane())
        inverse = self._k.floats(127) / peak.max(1e-30)
        return [(each * inverse + ROUNDER).view(I32).to(I8) for each in group]


def store_kv(k: Kernel, heads: Heads) -> None:
    """A job is one row. See VALUE_LIMITS for what becomes of a value that does not fit."""
    cache, keys, values, positions, tables, pages = k.arguments(I8, F32, F32, I32, I32, I32)
    position = positions[k.job]
    page, slot = pages[tables[k.job] + position // PAGE_SIZE], position % PAGE_SIZE
    with k.loop(0, heads.kv_count) as head:
        key, value = (x.row(k.job) + head * heads.size for x in (keys, values))
        faults = Variable(k.floats(0))
        for at, n in k.vectors(heads.size):
            size = k.load(value + at, n).magnitude().view(F32)
            faults.set(faults.get().where(size < VALUE_LIMITS[heads.kv_type], 1))
        sheet, is_faulty = Sheet.of_keys(k, heads, cache, page, head), faults.get().sum().lane() > 0
        sheet.store(slot, key, is_faulty, as_key=True)
        sheet.of_values().store(slot, value, is_faulty, as_key=False)
