"""The microkernel of a matmul with float weights."""

from octavo.model.backends.cpu.kernels import unpack
from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.kernels.tiles import Tile, Tiles, even_tiles
from octavo.model.backends.cpu.kernels.unpack import Group
from octavo.model.backends.cpu.llvm.emit import Value, Variable
from octavo.model.backends.cpu.panels import PanelLayout


class FloatTiles(Tiles):
    """The microkernel for F32, F16 and BF16 weights. A tile's sums stay in registers across its steps."""

    _UNROLL = 4  # steps

    def __init__(self, k: Kernel, layout: PanelLayout, group: Group, num_rows: Value) -> None:
        super().__init__(k, layout, group, num_rows, step_columns=1, slot_vectors=1)
        self.direct_sizes = k.isa.tiles
        self.max_direct_rows = 2 * max(k.isa.tiles)
        self.slab_sizes = {k.isa.accumulators // 2: 2} | even_tiles(k.isa)

    def accumulate_direct(self, tile: Tile) -> None:
        """Adds all the steps to a tile, from the packed weights."""
        sums = self._load_sums(tile)
        for start, count in self._k.spans(self.steps, self._UNROLL):
            self._prefetch(tile, count)
            for i in range(count):
                step = start + i
                blocks = [self._block(tile.first_panel + p, step) for p in range(tile.num_panels)]
                self._accumulate_step(tile, sums, step, [unpack.float_column(block) for block in blocks])
        self._store_sums(tile, sums)

    def unpack_slab(self, start: Value, stop: Value) -> None:
        """Fills the slab with these steps, as float32."""
        with self._k.loop(start, stop) as step:
            for panel in range(self._k.isa.group_panels):
                self._slot(step - start, panel).store(unpack.float_column(self._block(panel, step)))

    def accumulate_slab(self, tile: Tile, start: Value, stop: Value) -> None:
        """Adds the slab's steps to a tile."""
        k = self._k
        sums = self._load_sums(tile)
        counts = [self._UNROLL, 1] if self.steps % self._UNROLL else [self._UNROLL]
        for first, count in k.tiles(start, stop, counts):
            self._prefetch(tile, count)
            first_slot = self._slot(first - start, tile.first_panel)
            for i in range(count):
                step = first + i
                slot = first_slot + i * self._layout.group_rows
                weights = [(slot + p * k.lanes).load(k.lanes) for p in range(tile.num_panels)]
                self._accumulate_step(tile, sums, step, weights)
        self._store_sums(tile, sums)

    def _accumulate_step(
        self, tile: Tile, sums: list[list[Variable]], step: Value, weights: list[Value]
    ) -> None:
        for t, row in enumerate(tile.inputs):
            value = (row + step).broadcast(self._k.lanes)
            for p, weight in enumerate(weights):
                sums[p][t].set(self._k.multiply_add(weight, value, sums[p][t].get()))

    def _load_sums(self, tile: Tile) -> list[list[Variable]]:
        """Moves a tile's accumulators into registers, as [panel][token]."""
        return [
            [Variable(self._accumulator(tile, p, t).load(self._k.lanes)) for t in range(len(tile.inputs))]
            for p in range(tile.num_panels)
        ]

    def _store_sums(self, tile: Tile, sums: list[list[Variable]]) -> None:
        for p, row in enumerate(sums):
            for t, total in enumerate(row):
                self._accumulator(tile, p, t).store(total.get())
