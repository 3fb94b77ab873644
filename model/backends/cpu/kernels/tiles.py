"""The microkernels of a matmul: its inner loops, over one group of panels.

A step is one column of float weights, or 32 columns of quantized ones. A tile reads its steps either directly
from the packed weights, or from a slab into which they were unpacked. Whichever way an output is reached, it
gets the same operations in the same order.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from octavo.model.backends.cpu.alignment import CACHE_LINE, ceil_div
from octavo.model.backends.cpu.isa.instruction_set import SIGNED, Dot, DotStep, InstructionSet
from octavo.model.backends.cpu.kernels import quantize, unpack
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.kernels.unpack import Group, SubBlock
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32
from octavo.model.backends.cpu.panels import PanelLayout

_SLAB_BYTES = 16 << 10
_QUADS = quantize.BLOCK // 4  # in a step of quantized weights


class Tile(NamedTuple):
    """Some panels by some tokens."""

    first_panel: Value
    num_panels: int
    inputs: list[Pointer]  # each token's row
    accumulators: Pointer  # of the first panel and token, among the job's [rows, panels, lanes]


def even_tiles(isa: InstructionSet) -> dict[int, int]:
    """Leaves out the odd sizes above one. With many rows they would save little, and take long to compile."""
    return {tokens: panels for tokens, panels in isa.tiles.items() if tokens == 1 or tokens % 2 == 0}


class Tiles:
    """The addresses that both microkernels need.

    The slab is [steps, panels, slot]. A slot holds one step of one panel, which is `step_columns` columns
    and unpacks to `slot_vectors` vectors.
    """

    def __init__(
        self,
        k: Kernel,
        layout: PanelLayout,
        group: Group,
        num_rows: Value,
        step_columns: int,
        slot_vectors: int,
    ) -> None:
        self._num_rows = num_rows
        self._k = k
        self._layout = layout
        self._group = group
        self._step_columns = step_columns
        self._slot_size = slot_vectors * k.lanes
        block_steps = layout.type.block_size // step_columns
        self._parts = unpack.parts_of(layout)
        self._part_steps = block_steps // self._parts
        self.steps = layout.columns // step_columns
        fitting_steps = _SLAB_BYTES // (4 * slot_vectors * layout.group_rows)
        self.slab_steps = max(1, fitting_steps // block_steps) * block_steps  # whole blocks
        self._slab = k.scratch(F32, self.slab_steps * slot_vectors * layout.group_rows)
        self._prefetched = Variable(k.index(0))  # bytes of each of the next group's panels
        self._rows_since_prefetch = Variable(k.index(0))

    def steps_at_once(self) -> Value | int:
        """Gives the steps that all the rows' tiles take before any goes on: as a rule, a slab's."""
        return self.slab_steps

    def _block(self, panel: Value | int, index: Value) -> unpack.Block:
        return unpack.Block(self._layout, self._group.panel(panel), index, self._parts)

    def _slot(self, step: Value, panel: Value | int) -> Pointer:
        """Locates a slot. `step` counts from the slab's start."""
        return self._slab + (step * self._k.isa.group_panels + panel) * self._slot_size

    def _accumulator(self, tile: Tile, panel: int, token: int) -> Pointer:
        return tile.accumulators + (token * self._layout.group_rows + panel * self._k.lanes)

    def _prefetch(self, tile: Tile, steps: int = 1) -> None:
        """Prefetches the next job's weights at the pace of this job's work, as a tile takes some steps.

        Memory then works all through the job, and is never asked for more at once than it can queue.
        """
        layout = self._layout
        panels = self._k.isa.group_panels
        step_bytes = layout.block.itemsize * self._k.lanes * self._step_columns // layout.type.block_size
        share = ceil_div(steps * step_bytes * tile.num_panels, panels)
        rows = self._rows_since_prefetch
        rows.set(rows.get() + len(tile.inputs))
        with self._k.if_(rows.get() >= self._num_rows):
            rows.set(rows.get() - self._num_rows)
            done = self._prefetched.get()
            for line in range(0, share, CACHE_LINE):
                for panel in range(panels):
                    (self._group.panel(panel) + done + (layout.panel_bytes + line)).prefetch()
            self._prefetched.set(done + share)


class IntegerTiles(Tiles):
    """The microkernel for quantized weights and int8 inputs.

    The registers are full of integer sums, so the float accumulators stay in memory. A slot holds a step's
    quads, then each sub-block's scale, and then each one's offset if the type has them.
    """

    def __init__(self, k: Kernel, layout: PanelLayout, group: Group, num_rows: Value) -> None:
        # Every step has sub-blocks like these. Only their constants are used, so nothing is loaded.
        self._template = unpack.sub_blocks(unpack.Block(layout, group.panel(0), k.index(0)), 0)
        slot_vectors = _QUADS + sum(2 if sub_block.offset else 1 for sub_block in self._template)
        super().__init__(k, layout, group, num_rows, quantize.BLOCK, slot_vectors)
        # Q8_0's bytes can be used as they are stored.
        self._needs_unpacking = layout.type.name != "Q8_0" or k.isa.slab_dot is not None
        self.direct_sizes = k.isa.tiles if self._needs_unpacking else {}
        if layout.type.block_size > quantize.BLOCK:
            # A part is unrolled, so that its shifts are constants. Small tiles save code and registers.
            self.direct_sizes = {tokens: 2 for tokens in k.isa.tiles if tokens * self._part_steps <= 16}
        # The types with long parts are slow to unpack, so they go over to slabs sooner.
        direct_rows = {4: k.isa.direct_rows // 2, 8: 4}.get(self._part_steps, k.isa.direct_rows)
        self.max_direct_rows = direct_rows if self._needs_unpacking else 0
        self.slab_sizes = even_tiles(k.isa) if self._needs_unpacking else k.isa.tiles
        if self._template[0].max_weight == SIGNED:
            self.slab_sizes = k.isa.signed_tiles | self.slab_sizes

    def steps_at_once(self) -> Value | int:
        if self._needs_unpacking:
            return self.slab_steps
        # Nothing is stored in the slab, so a few rows can read each panel from end to end.
        return self._k.index(self.steps).where(self._num_rows <= 2 * max(self._k.isa.tiles), self.slab_steps)

    def accumulate_direct(self, tile: Tile) -> None:
        """Adds all the steps to a tile, and unpacks each as it goes."""
        steps = self._part_steps
        with self._k.loop(0, self._layout.blocks * self._parts) as index:
            parts = [self._block(tile.first_panel + p, index) for p in range(tile.num_panels)]
            for j in range(steps):
                self._prefetch(tile)
                panels = [unpack.sub_blocks(part, j) for part in parts]
                self._accumulate_step(tile, index * steps + j, panels, self._k.isa.dot)

    def unpack_slab(self, start: Value, stop: Value) -> None:
        """Fills the slab with these steps, as bytes and float32 scales."""
        if not self._needs_unpacking:
            return
        k = self._k
        with k.loop(start, stop, self._part_steps) as step, k.loop(0, k.isa.group_panels) as panel:
            part = self._block(panel, step // self._part_steps)
            for j in range(self._part_steps):
                self._write_slot(self._slot(step - start + j, panel), unpack.sub_blocks(part, j))

    def accumulate_slab(self, tile: Tile, start: Value, stop: Value) -> None:
        """Adds the slab's steps to a tile."""
        isa = self._k.isa
        with self._k.loop(start, stop) as step:
            self._prefetch(tile)
            if self._needs_unpacking:
                slot = self._slot(step - start, tile.first_panel)
                panels = [self._read_slot(slot + p * self._slot_size) for p in range(tile.num_panels)]
            else:
                blocks = (self._block(tile.first_panel + p, step) for p in range(tile.num_panels))
                panels = [unpack.sub_blocks(block, 0) for block in blocks]
            self._accumulate_step(tile, step, panels, isa.slab_dot.dot if isa.slab_dot else isa.dot)

    def _write_slot(self, slot: Pointer, sub_blocks: list[SubBlock]) -> None:
        lanes = self._k.lanes
        slab_dot = self._k.isa.slab_dot
        for number, sub_block in enumerate(sub_blocks):
            for (at, first), (_, second) in zip(sub_block.quads, sub_block.quads, strict=True):
                for i, quad in enumerate(slab_dot.arrange(first, second) if slab_dot else (first, second)):
                    (slot + (at // 4 + i) * lanes).store(quad)
            self._scale_in(slot, number).store(sub_block.scale())
            if sub_block.offset:
                self._offset_in(slot, number).store(sub_block.offset(1 / _sum_of(sub_block).factor))

    def _read_slot(self, slot: Pointer) -> list[SubBlock]:
        """Describes a slot as sub-blocks, which load from it when they are used."""
        lanes = self._k.lanes
        quads_each = _QUADS // len(self._template)
        sub_blocks = []
        for number, template in enumerate(self._template):
            indices = range(number * quads_each, (number + 1) * quads_each)
            sub_block = template._replace(
                quads=((4 * i, (slot.cast(I32) + i * lanes).load(lanes)) for i in indices),
                scale=partial(self._scale_in(slot, number).load, lanes),
                offset=partial(_stored_offset, self._offset_in(slot, number), lanes)
                if template.offset
                else None,
            )
            sub_blocks.append(sub_block)
        return sub_blocks

    def _scale_in(self, slot: Pointer, sub_block: int) -> Pointer:
        return slot + (_QUADS + sub_block) * self._k.lanes

    def _offset_in(self, slot: Pointer, sub_block: int) -> Pointer:
        return slot + (_QUADS + len(self._template) + sub_block) * self._k.lanes

    def _accumulate_step(self, tile: Tile, step: Value, panels: list[list[SubBlock]], dot: Dot) -> None:
        records = [row + step * quantize.RECORD_WORDS for row in tile.inputs]
        for sub_blocks in zip(*panels, strict=True):
            self._accumulate_sub_block(tile, sub_blocks, records, dot)

    def _accumulate_sub_block(
        self, tile: Tile, panels: Sequence[SubBlock], records: list[Pointer], dot: Dot
    ) -> None:
        """Adds the same sub-block of each panel, times each token's record of quantized inputs.

        With `dot` as the exact integer sum of weight * input, an accumulator grows by
        scale * (dot * input_scale - zero_point * input_sum) + offset * input_sum.
        """
        k = self._k
        first = panels[0]
        inputs = [record.cast(I32) for record in records]
        steps = (
            DotStep(weights=[quad for _, quad in quads], inputs=inputs, quad=quads[0][0] // 4)
            for quads in zip(*(panel.quads for panel in panels), strict=True)
        )
        sums = dot(steps, first.max_weight)
        scales = [panel.scale() for panel in panels]
        sum_word, factor = _sum_of(first)
        offsets = [panel.offset(1 / factor) for panel in panels if panel.offset]
        for t, record in enumerate(records):
            # A token's panels go through each stage together, since LLVM moves no load past a store.
            dots = [each[t].to(F32) for each in sums]
            input_scale = (record + quantize.SCALE).broadcast(k.lanes)
            input_sum = (record + sum_word).broadcast(k.lanes)
            if first.zero_point:
                excess = (
                    input_sum if factor == -first.zero_point else input_sum * (-first.zero_point / factor)
                )
                dots = [k.multiply_add(each, input_scale, excess) for each in dots]
            else:
                dots = [each * input_scale for each in dots]
            accumulators = [self._accumulator(tile, p, t) for p in range(len(panels))]
            totals = [
                k.multiply_add(each, scale, accumulator.load(k.lanes))
                for each, scale, accumulator in zip(dots, scales, accumulators, strict=True)
            ]
            for p, total in enumerate(totals):
                accumulators[p].store(k.multiply_add(offsets[p], input_sum, total) if offsets else total)


def _sum_of(sub_block: SubBlock) -> quantize.Sum:
    """Finds the sum of the inputs that a sub-block's columns meet."""
    return quantize.SUM if sub_block.half is None else quantize.HALF_SUMS[sub_block.half]


def _stored_offset(stored: Pointer, lanes: int, factor: float) -> Value:
    """Loads an offset from a slot, where it already has the factor."""
    return stored.load(lanes)
