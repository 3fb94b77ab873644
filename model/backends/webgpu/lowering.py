"""Chooses the kernels for a plan's ops, and gives each buffer its memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from octavo.model.backends.webgpu.gpu import Gpu, Memory
from octavo.model.backends.webgpu.inputs import Inputs, most_attention_jobs
from octavo.model.backends.webgpu.kernels import Kernels, Launch, padded
from octavo.model.backends.webgpu.weights import RowLayout, Weights, pieces
from octavo.model.plan import Plan, kv_types, ops
from octavo.model.plan.batch import PAGE_SIZE, Capacity
from octavo.model.plan.ops import Buffer, Op, Rows, unsupported_op
from octavo.model.weights.tensor import Tensor

_THREADS, _PRODUCT_THREADS = 64, 128
_FEW_ROWS, _MOST_SPLITS = 16, 16  # a step of so few rows splits each query's keys among workgroups


class Tile(NamedTuple):
    """A matrix product's kernel, a workgroup's share, and the numbers of rows that it is used for."""

    kernel: str
    outputs: int
    tokens: int
    rows: range


_TILES = (
    Tile("matvec", 8, 1, range(1, 2)),
    Tile("matvec", 8, 4, range(2, 9)),
    Tile("matmul", 64, 32, range(9, 1 << 32)),
)


class Routing(NamedTuple):
    experts: int
    used: int
    tiles: int  # the most that a step has


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int
    kv_type: kv_types.KvType

    @property
    def quads(self) -> int:
        return _parts(self.size, 4)

    @property
    def words(self) -> int:
        """Of one key or one value."""
        return kv_types.head_bytes(self.kv_type, 4 * self.quads) // 4


def _parts(total: int, size: int) -> int:
    return -(-total // size)


class Lowering:
    def __init__(self, plan: Plan, capacity: Capacity, gpu: Gpu) -> None:
        self._gpu, self._capacity = gpu, capacity
        self.inputs, self.weights = Inputs(gpu, capacity), Weights(gpu)
        self.kernels = Kernels(gpu, self.inputs.step)
        self.launches: list[Launch] = []
        self.caches: list[Memory] = []  # each is [pages, bytes]
        self.memory: dict[Buffer, Memory] = {}
        self._spare: dict[tuple[Rows, int], list[Memory]] = defaultdict(list)
        self._sorting: dict[Routing, tuple[Memory, Memory]] = {}
        self._split_results: dict[int, Memory] = {}  # by size
        self.inputs.experts_used = max((op.used for op in plan.ops if isinstance(op, ops.Experts)), default=0)

        last_reads = plan.last_reads()
        for op in plan.ops:
            self._lower(op, self._place(op.out))
            self._release(*last_reads[op])

    def _lower(self, op: Op, out: Memory) -> None:
        memory, inputs = self.memory, self.inputs
        match op:
            case ops.Embed():
                layout = RowLayout(op.table.type, op.table.columns)
                for piece in self.weights.matrix(op.table):
                    buffers = {
                        "out": out,
                        "rows": inputs.rows,
                        "weights": piece.memory,
                        "piece": piece.bounds,
                    }
                    self._add(
                        "embed",
                        buffers,
                        self._threads(Rows.TOKENS, layout.units),
                        layout=layout,
                        index=op.index,
                    )
            case ops.Norm():
                self._norm(op)
            case ops.Linear():
                bias = {"bias": self._gpu.holding(op.bias.values(), "biases")} if op.bias else {}
                for tile in _TILES:
                    self._product(op.out, op.x, (op.weight,), tile, bias)
            case ops.Rotary():
                turns, pairs = {"turns": inputs.turns(op.rope)}, len(op.rope.frequencies)
                self._elementwise("rotary", op.out, op.x, turns, head_size=op.head_size, pairs=pairs)
            case ops.Attention():
                self._attention(op)
            case ops.Activation():
                up = {"up": memory[op.up]} if op.up else {}
                self._elementwise("activation", op.out, op.x, up, function=op.function, gated=bool(up))
            case ops.Experts():
                self._experts(op)
            case ops.Scale():
                self._elementwise("scale", op.out, op.x, {}, factor=float(op.factor))
            case ops.Add():
                self._elementwise("add", op.out, op.x, {"y": memory[op.y]})
            case ops.SelectRows():
                self._elementwise("select_rows", op.out, op.x, {"batch": inputs.rows})
            case _:
                raise unsupported_op("--backend webgpu", op)

    def _norm(self, op: ops.Norm) -> None:
        weight, runs = op.weight.values(), op.x.width // op.weight.columns
        affine = np.stack([weight, op.bias.values() if op.bias else np.zeros_like(weight)], axis=-1)
        self._add(
            "norm",
            {
                "out": self.memory[op.out],
                "x": self.memory[op.x],
                "affine": self._gpu.holding(affine, "norms"),
            },
            self._threads(op.x.rows, runs * _THREADS),
            rows=op.x.rows.name.lower(),
            width=op.x.width,
            size=op.weight.columns,
            eps=float(op.eps),
            centered=op.centered,
        )

    def _elementwise(
        self, name: str, out: Buffer, x: Buffer, others: dict[str, Memory], **constants: Hashable
    ) -> None:
        buffers = {"out": self.memory[out], "x": self.memory[x], **others}
        groups = self._threads(out.rows, padded(out.width) // 4)
        self._add(name, buffers, groups, rows=out.rows.name.lower(), width=out.width, **constants)

    def _product(
        self,
        out: Buffer,
        x: Buffer,
        stack: tuple[Tensor, ...],
        tile: Tile,
        others: dict[str, Memory],
        routing: Routing | None = None,
    ) -> None:
        for piece in self.weights.matrix(*stack):

            def groups(tokens: int, outputs: int, count: int = piece.count) -> int:
                rows = outputs if out.rows is Rows.OUTPUTS else tokens
                if rows not in tile.rows:
                    return 0
                if routing:
                    return _most_tiles(rows, len(stack), routing.used, tile) * _parts(out.width, tile.outputs)
                return _parts(rows, tile.tokens) * _parts(count, tile.outputs)

            buffers = {
                "out": self.memory[out],
                "x": self.memory[x],
                "weights": piece.memory,
                "piece": piece.bounds,
            }
            self._add(
                tile.kernel,
                buffers | others,
                groups,
                threads=_PRODUCT_THREADS,
                tile=tile,
                layout=RowLayout(stack[0].type, stack[0].columns),
                rows=out.rows.name.lower(),
                width=out.width,
                biased="bias" in others,
                routed=routing is not None,
                routing=routing,
                fan_out=routing.used if routing and x.rows is Rows.TOKENS else 1,  # routes from one row of x
            )

    def _experts(self, op: ops.Experts) -> None:
        count, tokens = op.scores.width, self._capacity.tokens
        tiles = max(_most_tiles(min(tokens, tile.rows[-1]), count, op.used, tile) for tile in _TILES)
        routing = Routing(count, op.used, tiles)
        if routing not in self._sorting:
            sizes = 8 * tokens * op.used, 4 + 12 * tiles + 4 * count * tokens
            self._sorting[routing] = self._gpu.zeros(sizes[0], "routes"), self._gpu.zeros(sizes[1], "routes")
        routes = dict(zip(("choices", "sorted"), self._sorting[routing], strict=True))
        scores = {"scores": self.memory[op.scores]}
        self._add(
            "route", routes | scores, self._threads(Rows.TOKENS, 1), routing=routing, normalized=op.normalized
        )

        gate, up, activated = (
            Buffer(name, Rows.ROUTES, op.gates[0].rows) for name in ("gate", "up", "activated")
        )
        down = Buffer("down", Rows.ROUTES, op.x.width)
        for buffer in (gate, up, activated, down):
            self._place(buffer)
        for tile in _TILES:

            def once(tokens: int, _: int, tile: Tile = tile) -> int:
                return tokens in tile.rows

            self._add("sort", routes, once, routing=routing, tile=tile)
            self._product(gate, op.x, op.gates, tile, routes, routing)
            self._product(up, op.x, op.ups, tile, routes, routing)
        self._elementwise(
            "activation", activated, gate, {"up": self.memory[up]}, function=op.function, gated=True
        )
        for tile in _TILES:
            self._product(down, activated, op.downs, tile, routes, routing)
        self._elementwise("combine", op.out, down, routes, routing=routing)
        self._release(gate, up, activated, down)

    def _attention(self, op: ops.Attention) -> None:
        heads, capacity = Heads(op.heads, op.kv_heads, op.head_size, op.kv_type), self._capacity
        sharing, head_bytes = op.heads // op.kv_heads, capacity.pages * PAGE_SIZE * 2 * 4 * heads.words
        buffers = {name: self.memory[getattr(op, name)] for name in ("out", "q", "k", "v")}
        buffers |= {
            "rows": self.inputs.rows,
            "pages": self.inputs.pages,
            "jobs": self.inputs.attention_jobs(sharing),
        }
        keys = min(op.window if op.window and op.causal else capacity.context, capacity.context)
        splits = min(_parts(keys, self._gpu.keys_per_split), _MOST_SPLITS)
        if splits > 1:
            size = 4 * _FEW_ROWS * op.heads * splits * (op.head_size + 2)
            if size not in self._split_results:
                self._split_results[size] = self._gpu.zeros(size, "attention's partial results")
            buffers["parts"] = self._split_results[size]
        for piece in pieces(
            self._gpu, op.kv_heads, head_bytes, "one head's keys and values", "fewer --kv-cache-tokens"
        ):
            self.caches.append(piece.memory)
            buffers |= {"cache": piece.memory, "piece": piece.bounds}
            limit = kv_types.VALUE_LIMITS[op.kv_type]
            self._add(
                "store_kv",
                buffers,
                self._threads(Rows.TOKENS, 2 * piece.count),
                heads=heads,
                value_limit=limit,
            )

            def groups(tokens: int, _: int, count: int = piece.count) -> int:
                jobs = count * most_attention_jobs(tokens, sharing, capacity)
                return jobs * splits if tokens <= _FEW_ROWS else jobs

            self._add(
                "attention",
                buffers,
                groups,
                threads=max(_THREADS, 1 << (heads.quads - 1).bit_length()),
                heads=heads,
                scale=float(op.scale),
                window=op.window,
                cap=op.cap and float(op.cap),
                causal=op.causal,
                splits=splits,
                few_rows=_FEW_ROWS,
            )

        def merging(tokens: int, _: int) -> int:
            return _parts(tokens * op.out.width, _THREADS) if tokens <= _FEW_ROWS else 0

        if splits > 1:
            self._add("merge", buffers, merging, heads=heads, splits=splits)

    def _add(
        self, name: str, buffers: dict[str, Memory], groups: Callable[[int, int], int], **constants: Hashable
    ) -> None:
        self.launches.append(self.kernels.launch(name, buffers, groups, **{"threads": _THREADS, **constants}))

    def _threads(self, rows: Rows, each: int) -> Callable[[int, int], int]:
        """Enough workgroups for this many threads a row."""
        return lambda tokens, outputs: _parts(self._count(rows, tokens, outputs) * each, _THREADS)

    def _count(self, rows: Rows, tokens: int, outputs: int) -> int:
        if rows is Rows.ROUTES:
            return tokens * self.inputs.experts_used
        return outputs if rows is Rows.OUTPUTS else tokens

    def _place(self, buffer: Buffer) -> Memory:
        """Memory passes only between buffers of one width, so that its padding stays zero."""
        if spare := self._spare[buffer.rows, buffer.width]:
            self.memory[buffer] = spare.pop()
        else:
            rows = self._count(buffer.rows, self._capacity.tokens, self._capacity.outputs)
            size = 4 * rows * padded(buffer.width)
            way_out = "a lower --max-num-seqs or --max-model-len"
            self.memory[buffer] = self._gpu.zeros(size, f"a step's rows of width {buffer.width:,}", way_out)
        return self.memory[buffer]

    def _release(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            self._spare[buffer.rows, buffer.width].append(self.memory[buffer])


def _most_tiles(tokens: int, experts: int, used: int, tile: Tile) -> int:
    """Each expert's last tile may not be full."""
    return min(tokens * used, tokens * used // tile.tokens + experts)
