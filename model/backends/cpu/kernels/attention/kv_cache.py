"""The layout of the paged KV cache, and the kernel that writes to it.

The cache is bytes, [pages, KV heads, keys or values, KV block]. A slot is one token's place in a page. Keys
lie as [head size, slot], so that a lane is one key, and values as [slot, head size], so that a lane is one
element of the output. In q8, float32 scales follow each, as [groups of elements, slot]. `int8_heads` gives
the layout of a KV block in int8.
"""

import math
from dataclasses import dataclass
from functools import reduce

from octavo.model.backends.cpu.kernels.attention import int8_heads
from octavo.model.backends.cpu.kernels.kernel import ROUNDER, ByteArray, F32Array, I32Array, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I8, I16, I32
from octavo.model.plan.batch import PAGE_SIZE
from octavo.model.plan.kv_types import Q8_GROUP, VALUE_LIMITS, KvType, head_bytes


@dataclass(frozen=True)
class HeadLayout:
    """The heads of one attention layer, and the type in which it caches them."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    kv_type: KvType

    @property
    def queries_per_kv(self) -> int:
        """The number of query heads that share a KV head, in grouped-query attention (GQA)."""
        return self.num_heads // self.num_kv_heads

    @property
    def kv_block_bytes(self) -> int:
        return PAGE_SIZE * head_bytes(self.kv_type, self.head_size)


class KVBlock:
    """The keys, or the values, of one KV head in one page."""

    def __init__(self, k: Kernel, heads: HeadLayout, start: Pointer) -> None:
        self._k = k
        self._heads = heads
        self.start = start
        self._elements = start.cast({"f32": F32, "f16": I16, "q8": I8, "int8": I8}[heads.kv_type])
        self._scales = (self._elements + PAGE_SIZE * heads.head_size).cast(F32)

    @classmethod
    def of_keys(cls, k: Kernel, heads: HeadLayout, cache: Pointer, page: Value, kv_head: Value) -> "KVBlock":
        return cls(k, heads, cache + (page * heads.num_kv_heads + kv_head) * (2 * heads.kv_block_bytes))

    def value_block(self) -> "KVBlock":
        """Returns the values that belong to this block of keys."""
        return KVBlock(self._k, self._heads, self.start + self._heads.kv_block_bytes)

    def load_keys(self, element: Value, first_slot: int) -> Value:
        """Loads one element of consecutive keys as float32, with a lane for each key."""
        k = self._k
        loaded = self._to_float((self._elements + element * PAGE_SIZE + first_slot).load(k.lanes))
        if self._heads.kv_type == "q8":
            return loaded * self._scale(element, first_slot).load(k.lanes)
        return loaded

    def load_value(self, slot: Value, first_element: Value, count: int) -> Value:
        """Loads consecutive elements of one value as float32."""
        k = self._k
        loaded = self._to_float(k.load(self._elements + slot * self._heads.head_size + first_element, count))
        if self._heads.kv_type == "q8":
            return loaded * self._scale(first_element, slot).broadcast(k.lanes)
        return loaded

    def store(self, slot: Value, source: Pointer, is_faulty: Value, *, as_key: bool) -> None:
        """Writes one key or value. If it is faulty, a key is stored as NaN and a value as zeros."""
        k = self._k
        head_size = self._heads.head_size
        replacement = k.floats(math.nan if as_key else 0)
        if self._heads.kv_type == "int8":
            int8_heads.store(k, self.start, slot, source, head_size, is_faulty, as_key=as_key)
            return
        for first, width in k.spans(head_size, Q8_GROUP):
            spans = [(first + at, min(k.lanes, width - at)) for at in range(0, width, k.lanes)]
            group = [replacement.where(is_faulty, k.load(source + at, count)) for at, count in spans]
            encoded = self._encode(group, self._scale(first, slot))
            for (at, count), vector in zip(spans, encoded, strict=True):
                if as_key:
                    column = self._elements + at * PAGE_SIZE + slot
                    for i in range(count):
                        (column + i * PAGE_SIZE).store(vector.lane(i))
                else:
                    k.store(self._elements + slot * head_size + at, vector, count)

    def _scale(self, element: Value, slot: Value | int) -> Pointer:
        return self._scales + element // Q8_GROUP * PAGE_SIZE + slot

    def _to_float(self, stored: Value) -> Value:
        match self._heads.kv_type:
            case "f16":
                return self._k.isa.from_half(stored)
            case "q8":
                return stored.to(I32).to(F32)
        return stored

    def _encode(self, group: list[Value], scale: Pointer) -> list[Value]:
        """Converts a group of elements to the cache's type. In q8, it also stores the group's scale."""
        if self._heads.kv_type == "f32":
            return group
        if self._heads.kv_type == "f16":
            return [self._k.isa.to_half(each) for each in group]
        absmax = reduce(Value.max, map(Value.abs_bits, group)).reduce_lanes(Value.max).view(F32)
        scale.store((absmax / 127.0).lane())
        inverse = self._k.floats(127) / absmax.max(1e-30)
        return [(each * inverse + ROUNDER).view(I32).to(I8) for each in group]


def store_kv(
    k: Kernel,
    cache: ByteArray,
    keys: F32Array,
    values: F32Array,
    positions: I32Array,
    table_starts: I32Array,
    page_tables: I32Array,
    *,
    heads: HeadLayout,
) -> None:
    """Writes each row's key and value to its slot in the cache, as vLLM's `reshape_and_cache` does.

    Shapes: cache [pages, bytes]; keys and values [rows, KV heads * head size]; positions and table_starts
        [rows]; page_tables has every sequence's page table, end to end.
    Job: one row.
    Loops: KV heads, then the elements: once to check the value, once for the key and once for the value.

    VALUE_LIMITS says what becomes of a value that does not fit.
    """
    position = positions[k.job]
    page = page_tables[table_starts[k.job] + position // PAGE_SIZE]
    slot = position % PAGE_SIZE
    with k.loop(0, heads.num_kv_heads) as kv_head:
        key = keys.row(k.job) + kv_head * heads.head_size
        value = values.row(k.job) + kv_head * heads.head_size
        faults = Variable(k.floats(0))
        for at, count in k.vectors(heads.head_size):
            magnitude = k.load(value + at, count).abs_bits().view(F32)
            faults.set(faults.get().where(magnitude < VALUE_LIMITS[heads.kv_type], 1))
        key_block = KVBlock.of_keys(k, heads, cache, page, kv_head)
        is_faulty = faults.get().sum().lane() > 0
        key_block.store(slot, key, is_faulty, as_key=True)
        key_block.value_block().store(slot, value, is_faulty, as_key=False)
