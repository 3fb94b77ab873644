"""The inner loops of a matmul, over one group of panels.

A step is one column of float weights, or 32 columns of integers. A slab is as many steps of the group as fit
the L1 cache once unpacked. Whichever way an output is reached, it gets the same operations in the same order.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from octavo.model.backends.cpu.isa.instruction_set import SIGNED, DotStep
from octavo.model.backends.cpu.kernels import quantize, unpack
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32
from octavo.model.backends.cpu.panels import CACHE_LINE, PanelLayout

_SLAB_BYTES = 16 << 10


class Tile(NamedTuple):
    """Some panels by some tokens."""

    first_panel: Value
    height: int  # in panels
    inputs: list[Pointer]  # each token's row
    totals: Pointer  # of the first panel and token, among the job's [rows, panels, lanes]


class _Tiles:
    def __init__(self, k: Kernel, layout: PanelLayout, group: Pointer, columns: int, vectors: int) -> None:
        """A step has this many `columns`, and each panel's part of it unpacks to this many `vectors`."""
        self._k, self._layout, self._group, self._columns = k, layout, group, columns
        self._slot_size = vectors * k.lanes
        self.steps, block_steps = layout.columns // columns, layout.type.block_size // columns
        fitting = _SLAB_BYTES // (4 * vectors * layout.group_rows)
        self.slab_steps = max(1, fitting // block_steps) * block_steps
        self._slab = k.scratch(F32, self.slab_steps * vectors * layout.group_rows)

    def _block(self, panel: Value | int, index: Value) -> unpack.Block:
        return unpack.Block(self._layout, self._group + panel * self._layout.panel_bytes, index)

    def _slot(self, step: Value, panel: Value | int) -> Pointer:
        """`step` counts from the slab's start."""
        return self._slab + (step * self._k.isa.group_panels + panel) * self._slot_size

    def _total(self, tile: Tile, panel: int, token: int) -> Pointer:
        return tile.totals + (token * self._layout.group_rows + panel * self._k.lanes)

    def _prefetch(self, tile: Tile, step: Value, steps: int = 1) -> None:
        """Few rows wait on memory, so the next job's weights are fetched at the pace that these are used."""
        layout = self._layout
        step_bytes = layout.block.itemsize * self._k.lanes * self._columns // layout.type.block_size
        for p in range(tile.height):
            panel = self._group + (tile.first_panel + p + self._k.isa.group_panels) * layout.panel_bytes
            for line in range(0, steps * step_bytes, CACHE_LINE):
                (panel + step * step_bytes + line).prefetch()


class FloatTiles(_Tiles):
    _UNROLLED = 4  # steps

    def __init__(self, k: Kernel, layout: PanelLayout, group: Pointer) -> None:
        super().__init__(k, layout, group, columns=1, vectors=1)
        self.direct_heights, self.slab_heights = k.isa.tiles, {k.isa.accumulators // 2: 2} | k.isa.tiles

    def add_directly(self, tile: Tile) -> None:
        k, sums = self._k, self._load(tile)
        for start, count in k.spans(self.steps, self._UNROLLED):
            self._prefetch(tile, start, count)
            for step in (start + i for i in range(count)):
                blocks = [self._block(tile.first_panel + p, step) for p in range(tile.height)]
                self._add(tile, sums, step, [unpack.floats(block) for block in blocks])
        self._store(tile, sums)

    def unpack_slab(self, start: Value, stop: Value) -> None:
        with self._k.loop(start, stop) as step:
            for panel in range(self._k.isa.group_panels):
                self._slot(step - start, panel).store(unpack.floats(self._block(panel, step)))

    def add_slab(self, tile: Tile, start: Value, stop: Value) -> None:
        k, sums = self._k, self._load(tile)
        for first, count in k.tiles(
            start, stop, [self._UNROLLED, 1][: 1 + bool(self.steps % self._UNROLLED)]
        ):
            self._prefetch(tile, first, count)
            slots = self._slot(first - start, tile.first_panel)
            for i in range(count):
                at = slots + i * self._layout.group_rows
                self._add(
                    tile, sums, first + i, [(at + p * k.lanes).load(k.lanes) for p in range(tile.height)]
                )
        self._store(tile, sums)

    def _add(self, tile: Tile, sums: list[list[Variable]], step: Value, weights: list[Value]) -> None:
        for t, row in enumerate(tile.inputs):
            value = (row + step).broadcast(self._k.lanes)
            for p, weight in enumerate(weights):
                sums[p][t].set(self._k.multiply_add(weight, value, sums[p][t].get()))

    def _load(self, tile: Tile) -> list[list[Variable]]:
        return [
            [Variable(self._total(tile, p, t).load(self._k.lanes)) for t in range(len(tile.inputs))]
            for p in range(tile.height)
        ]

    def _store(self, tile: Tile, sums: list[list[Variable]]) -> None:
        for p, row in enumerate(sums):
            for t, total in enumerate(row):
                self._total(tile, p, t).store(total.get())


class IntegerTiles(_Tiles):
    """The registers are full of integer sums, so the float totals stay in memory."""

    def __init__(self, k: Kernel, layout: PanelLayout, group: Pointer) -> None:
        self._shape = unpack.integers(unpack.Block(layout, group, k.index(0)), 0)  # all but the values
        vectors = 8 + sum(2 if run.offset else 1 for run in self._shape)
        super().__init__(k, layout, group, quantize.BLOCK, vectors)
        self._parts = layout.type.block_size // quantize.BLOCK
        self._is_packed = layout.type.name != "Q8_0"  # whose bytes are used as they lie
        # A block is unrolled, so that its shifts are constants. Large ones get small tiles, for less code.
        self.direct_heights = k.isa.tiles if self._parts == 1 else {2: 2, 1: 2}
        self.slab_heights = k.isa.tiles
        if self._shape[0].largest == SIGNED:
            self.slab_heights = k.isa.signed_tiles | k.isa.tiles
        if not self._is_packed:
            self.direct_heights = {}

    def add_directly(self, tile: Tile) -> None:
        with self._k.loop(0, self._layout.blocks) as index:
            blocks = [self._block(tile.first_panel + p, index) for p in range(tile.height)]
            for part in range(self._parts):
                step = index * self._parts + part
                self._add(tile, step, [unpack.integers(block, part) for block in blocks])

    def unpack_slab(self, start: Value, stop: Value) -> None:
        if not self._is_packed:
            return
        k = self._k
        with k.loop(start, stop, self._parts) as step, k.loop(0, k.isa.group_panels) as panel:
            block = self._block(panel, step // self._parts)
            for part in range(self._parts):
                slot, runs = self._slot(step - start + part, panel), unpack.integers(block, part)
                for number, run in enumerate(runs):
                    for at, quad in run.quads:
                        (slot + at // 4 * k.lanes).store(quad)
                    (slot + (8 + number) * k.lanes).store(run.scale())
                    if run.offset:
                        (slot + (8 + len(runs) + number) * k.lanes).store(run.offset())

    def add_slab(self, tile: Tile, start: Value, stop: Value) -> None:
        with self._k.loop(start, stop) as step:
            if self._is_packed:
                slots = self._slot(step - start, tile.first_panel)
                runs = [self._unpacked(slots + p * self._slot_size) for p in range(tile.height)]
            else:
                runs = [
                    unpack.integers(self._block(tile.first_panel + p, step), 0) for p in range(tile.height)
                ]
            self._add(tile, step, runs)

    def _unpacked(self, slot: Pointer) -> list[unpack.Run]:
        lanes, count = self._k.lanes, len(self._shape)
        each = 8 // count
        return [
            run._replace(
                quads=_quads(slot, range(n * each, (n + 1) * each), lanes),
                scale=partial((slot + (8 + n) * lanes).load, lanes),
                offset=run.offset and partial((slot + (8 + count + n) * lanes).load, lanes),
            )
            for n, run in enumerate(self._shape)
        ]

    def _add(self, tile: Tile, step: Value, panels: list[list[unpack.Run]]) -> None:
        self._prefetch(tile, step)
        records = [row + step * quantize.RECORD_WORDS for row in tile.inputs]
        for runs in zip(*panels, strict=True):
            self._add_run(tile, runs, records)

    def _add_run(self, tile: Tile, runs: Sequence[unpack.Run], records: list[Pointer]) -> None:
        """`runs` has the same columns of each panel."""
        k, zero, half = self._k, runs[0].zero, runs[0].half
        steps = (
            DotStep([quad for _, quad in quads], [record.cast(I32) for record in records], quads[0][0] // 4)
            for quads in zip(*(run.quads for run in runs), strict=True)
        )
        sums = k.isa.dot(steps, runs[0].largest)
        scales, offsets = [run.scale() for run in runs], [run.offset() for run in runs if run.offset]
        for t, record in enumerate(records):
            input_scale = (record + quantize.SCALE).broadcast(k.lanes)
            word = quantize.SUM if half is None else quantize.HALF_SUMS + half
            input_sum = (record + word).broadcast(k.lanes)
            excess = input_sum * -zero
            for p, scale in enumerate(scales):
                dot, home = sums[p][t].to(F32), self._total(tile, p, t)
                dot = k.multiply_add(dot, input_scale, excess) if zero else dot * input_scale
                total = k.multiply_add(dot, scale, home.load(k.lanes))
                home.store(k.multiply_add(offsets[p], input_sum, total) if offsets else total)


def _quads(slot: Pointer, numbers: range, lanes: int) -> Iterator[tuple[int, Value]]:
    return ((4 * i, (slot.cast(I32) + i * lanes).load(lanes)) for i in numbers)
