"""Chooses the kernels for a plan's ops, and gives each buffer its memory."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from octavo.model.backends.webgpu.gpu import Gpu, Memory
from octavo.model.backends.webgpu.inputs import Inputs, max_attention_jobs
from octavo.model.backends.webgpu.kernels import Kernels, Launch, Workgroups, ceil_div, padded
from octavo.model.backends.webgpu.recurrent import Recurrent, shader_for
from octavo.model.backends.webgpu.weights import Piece, RowLayout, Weights, allocate_pieces
from octavo.model.errors import ModelError
from octavo.model.plan import Plan, kv_types, ops
from octavo.model.plan.batch import PAGE_SIZE, Capacity
from octavo.model.plan.caches import CacheKind
from octavo.model.plan.ops import Buffer, Op, Rows, unsupported_op
from octavo.model.plan.ops.experts import ClampedSwiGlu
from octavo.model.plan.options import refuse_other_options
from octavo.model.weights.tensor import Tensor

_THREADS = 64  # in a workgroup
_MATMUL_THREADS = 128
# A step of so few rows splits each query's keys among workgroups, as flash decoding does.
_MAX_SPLIT_ROWS = 16
_MAX_SPLITS = 16
# A model that uses any other option of an op is refused.
_OPTIONS: dict[type[Op], set[str]] = {
    ops.Attention: {"window", "cap", "causal", "kv_type", "sinks", "position_bias"},
    ops.Experts: {"selection_bias", "scales", "gate_bias", "up_bias", "down_bias"},
    ops.GatedDeltaRule: {"eps"},
    ops.MambaScan: {"min_step", "max_step"},
}


class Tile(NamedTuple):
    """A matmul kernel, the outputs and tokens of one workgroup, and the batch sizes that it is used for."""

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
    """The sizes of a mixture of experts that its shaders are compiled for."""

    rows: str  # the field of a step that counts the rows to route
    experts: int
    used: int
    tiles: int  # the most that a step has


@dataclass(frozen=True)
class Heads:
    """The sizes of an attention op that its shaders are compiled for."""

    count: int
    kv_count: int
    size: int
    kv_type: kv_types.KvType

    @property
    def quads(self) -> int:
        """The number of four-element vectors in a head. The last is padded with zeros."""
        return ceil_div(self.size, 4)

    @property
    def words(self) -> int:
        """The number of 32-bit words in one cached key or value."""
        return kv_types.head_bytes(self.kv_type, 4 * self.quads) // 4


class StoredKv(NamedTuple):
    """A layer's KV cache, and the op that fills it."""

    op: ops.Attention
    heads: Heads
    pieces: list[Piece]


class Lowering:
    """A plan as `launches`, with all of their memory allocated.

    A matmul has a launch for each tile, of which a step runs only the one that suits its number of rows.
    """

    def __init__(self, plan: Plan, capacity: Capacity, gpu: Gpu) -> None:
        self._gpu = gpu
        self._capacity = capacity
        self.inputs = Inputs(gpu, capacity)
        self.weights = Weights(gpu)
        self.kernels = Kernels(gpu, self.inputs.step)
        self.launches: list[Launch] = []
        self.caches: dict[CacheKind, list[tuple[Memory, int]]] = defaultdict(list)  # with a slot's bytes
        self.memory: dict[Buffer, Memory] = {}
        self._free: dict[tuple[Rows, int], list[Memory]] = defaultdict(list)
        self._route_buffers: dict[Routing, dict[str, Memory]] = {}
        self._stored: dict[str, StoredKv] = {}  # by the name of the op's output
        self._split_results: dict[int, Memory] = {}  # by size
        routers = [op.router for op in plan.ops if isinstance(op, ops.Experts)]
        self.inputs.experts_used = max((router.used for router in routers), default=0)

        last_reads = plan.last_reads()
        for op in plan.ops:
            refuse_other_options("--backend webgpu", op, _OPTIONS)
            if isinstance(op, ops.MappedEmbed):  # the host fills it first, so no earlier op may share it
                self.memory[op.out] = self.inputs.looked_up(op.table)
                continue
            self._allocate(op.out)
            self._lower(op)
            self._release(*last_reads[op])

    def _lower(self, op: Op) -> None:
        memory = self.memory
        inputs = self.inputs
        match op:
            case ops.Embed():
                self._embed(op)
            case ops.Norm():
                self._norm(op)
            case ops.Linear():
                bias = self._bias(op.bias)
                for tile in _TILES:
                    self._matmul(op.out, op.x, (op.weight,), tile, bias)
            case ops.Rotary():
                cos_sin = {"cos_sin": inputs.cos_sin(op.rope, op.x.rows)}
                pairs = len(op.rope.frequencies)
                self._elementwise("rotary", op.out, op.x, cos_sin, head_size=op.head_size, pairs=pairs)
            case ops.Attention():
                self._attention(op)
            case ops.SharedAttention():
                self._attend(op.out, op.q, self._stored[op.source])
            case ops.CausalConv() | ops.GatedDeltaRule() | ops.MambaScan():
                self._recurrent(op)
            case ops.Activation():
                self._activation(op)
            case ops.Experts():
                self._experts(op)
            case ops.Scale():
                self._elementwise("scale", op.out, op.x, {}, factor=float(op.factor))
            case ops.ScaleByPosition():
                factors = self._gpu.upload(op.factors(self._capacity.context), "the queries' scales")
                others = {"factors": factors, "batch": inputs.rows}
                self._elementwise("scale_by_position", op.out, op.x, others, period=op.period)
            case ops.SliceColumns():
                self._elementwise("slice_columns", op.out, op.x, {}, start=op.start, x_width=op.x.width)
            case ops.Add():
                self._elementwise("add", op.out, op.x, {"y": memory[op.y]})
            case ops.SelectRows():
                self._elementwise("select_rows", op.out, op.x, {"batch": inputs.rows})
            case _:
                raise unsupported_op("--backend webgpu", op)

    def _embed(self, op: ops.Embed) -> None:
        layout = RowLayout(op.table.type, op.table.columns)
        groups = self._groups_for(Rows.TOKENS, layout.units)
        buffers = {"out": self.memory[op.out], "rows": self.inputs.rows}
        for piece in self.weights.matrix(op.table):
            buffers |= {"weights": piece.memory, "piece": piece.bounds}
            self._launch("embed", buffers, groups, layout=layout, index=op.index)

    def _norm(self, op: ops.Norm) -> None:
        weight = op.weight.values() if op.weight else np.ones(op.size, np.float32)
        runs = op.x.width // op.size
        affine = np.stack([weight, op.bias.values() if op.bias else np.zeros_like(weight)], axis=-1)
        self._launch(
            "norm",
            {
                "out": self.memory[op.out],
                "x": self.memory[op.x],
                "affine": self._gpu.upload(affine, "norms"),
            },
            self._groups_for(op.x.rows, runs * _THREADS),
            rows=op.x.rows.name.lower(),
            width=op.x.width,
            size=op.size,
            weight_width=len(weight),
            eps=float(op.eps),
            centered=op.centered,
        )

    def _activation(self, op: ops.Activation) -> None:
        up = {"up": self.memory[op.up]} if op.up else {}
        self._elementwise(
            "activation", op.out, op.x, up, function=op.function, gated=bool(up), x_width=op.x.width
        )

    def _elementwise(
        self, name: str, out: Buffer, x: Buffer, others: dict[str, Memory], **constants: Hashable
    ) -> None:
        buffers = {"out": self.memory[out], "x": self.memory[x], **others}
        groups = self._groups_for(out.rows, padded(out.width) // 4)
        self._launch(name, buffers, groups, rows=out.rows.name.lower(), width=out.width, **constants)

    def _matmul(
        self,
        out: Buffer,
        x: Buffer,
        stack: tuple[Tensor, ...],
        tile: Tile,
        others: dict[str, Memory],
        routing: Routing | None = None,
    ) -> None:
        """Adds one tile's launches of a matmul. With `routing`, `stack` has a matrix for each expert."""
        for piece in self.weights.matrix(*stack):

            def groups(tokens: int, outputs: int, count: int = piece.count) -> int:
                rows = outputs if out.rows is Rows.OUTPUTS else tokens
                if rows not in tile.rows:
                    return 0
                if routing:
                    tiles = _max_tiles(rows, len(stack), routing.used, tile)
                    return tiles * ceil_div(out.width, tile.outputs)
                return ceil_div(rows, tile.tokens) * ceil_div(count, tile.outputs)

            buffers = {
                "out": self.memory[out],
                "x": self.memory[x],
                "weights": piece.memory,
                "piece": piece.bounds,
            }
            self._launch(
                tile.kernel,
                buffers | others,
                groups,
                threads=_MATMUL_THREADS,
                tile=tile,
                layout=RowLayout(stack[0].type, stack[0].columns),
                rows=out.rows.name.lower(),
                width=out.width,
                biased="bias" in others,
                routed=routing is not None,
                routing=routing,
                fan_out=routing.used if routing and x.rows is not Rows.ROUTES else 1,  # routes from one row
            )

    def _experts(self, op: ops.Experts) -> None:
        """Routes the tokens, sorts the routes by expert, runs the MLPs and combines their outputs."""
        routing = self._route(op)
        routes = self._route_buffers[routing]
        for tile in _TILES:

            def one_group(tokens: int, _: int, tile: Tile = tile) -> int:
                return 1 if tokens in tile.rows else 0

            self._launch("sort", routes, one_group, routing=routing, tile=tile)

        def project(x: Buffer, stack: tuple[Tensor, ...], bias: Tensor | None) -> Buffer:
            out = Buffer(stack[0].name, Rows.ROUTES, stack[0].rows)
            self._allocate(out)
            others = routes | self._bias(bias)
            for tile in _TILES:
                self._matmul(out, x, stack, tile, others, routing)
            return out

        gate = project(op.x, op.gates, op.gate_bias) if op.gates else None
        up = project(op.x, op.ups, op.up_bias)
        activated = Buffer("activated", Rows.ROUTES, up.width)
        self._allocate(activated)
        if isinstance(op.function, ClampedSwiGlu):
            assert gate is not None
            alpha, limit = map(float, op.function)
            self._elementwise(
                "clamped_swiglu", activated, gate, {"up": self.memory[up]}, alpha=alpha, limit=limit
            )
        else:
            self._activation(ops.Activation(activated, gate or up, up if gate else None, op.function))
        down = project(activated, op.downs, op.down_bias)
        self._elementwise("combine", op.out, down, routes, routing=routing)
        self._release(*filter(None, (gate, up, activated, down)))

    def _route(self, op: ops.Experts) -> Routing:
        """Chooses each token's experts and their weights."""
        count = op.scores.width
        router = op.router
        tokens = self._capacity.tokens
        tiles = max(_max_tiles(min(tokens, tile.rows[-1]), count, router.used, tile) for tile in _TILES)
        routing = Routing(op.x.rows.name.lower(), count, router.used, tiles)
        if routing not in self._route_buffers:
            self._route_buffers[routing] = {  # `routes.wgsl` declares the structures
                "choices": self._gpu.zeros(8 * tokens * router.used, "routes"),
                "sorted": self._gpu.zeros(4 + 12 * tiles + 4 * count * tokens, "routes"),
            }
        adjustments = np.empty((count, 2), np.float32)
        adjustments[:, 0] = op.selection_bias.values() if op.selection_bias else 0
        adjustments[:, 1] = router.factor * (op.scales.values() if op.scales else 1)
        buffers = self._route_buffers[routing] | {
            "logits": self.memory[op.scores],
            "adjustments": self._gpu.upload(adjustments, "a router's biases"),
        }
        groups = self._groups_for(op.x.rows, 1)
        self._launch("route", buffers, groups, routing=routing, router=router, biased=bool(op.selection_bias))
        return routing

    def _bias(self, bias: Tensor | None) -> dict[str, Memory]:
        return {"bias": self._gpu.upload(bias.values(), "biases")} if bias else {}

    def _attention(self, op: ops.Attention) -> None:
        """Allocates the KV cache, stores the new keys and values, and attends."""
        if op.kv_type == "int8":
            raise ModelError("--backend webgpu", "unsupported --kv-cache-dtype int8; use f16, f32 or q8")
        heads = Heads(op.heads, op.kv_heads, op.head_size, op.kv_type)
        page_bytes = PAGE_SIZE * 2 * 4 * heads.words  # for one head
        head_bytes = self._capacity.pages * page_bytes
        pieces = allocate_pieces(
            self._gpu, op.kv_heads, head_bytes, "one head's keys and values", "fewer --kv-cache-tokens"
        )
        buffers = {
            "k": self.memory[op.k],
            "v": self.memory[op.v],
            "rows": self.inputs.rows,
            "pages": self.inputs.pages,
        }
        for piece in pieces:
            self.caches["full"].append((piece.memory, piece.count * page_bytes))
            buffers |= {"cache": piece.memory, "piece": piece.bounds}
            groups = self._groups_for(Rows.TOKENS, 2 * piece.count)
            limit = kv_types.VALUE_LIMITS[op.kv_type]
            self._launch("store_kv", buffers, groups, heads=heads, value_limit=limit)
        self._stored[op.out.name] = StoredKv(op, heads, pieces)
        self._attend(op.out, op.q, self._stored[op.out.name])

    def _attend(self, out: Buffer, q: Buffer, stored: StoredKv) -> None:
        """Attends over a cache with the options of the op that fills it, and merges any splits."""
        op, heads, pieces = stored
        capacity = self._capacity
        group_size = op.heads // op.kv_heads
        query_rows = q.rows.name.lower()
        buffers = {
            "out": self.memory[out],
            "q": self.memory[q],
            "rows": self.inputs.rows_of(q.rows),
            "pages": self.inputs.pages,
            "jobs": self.inputs.attention_jobs(group_size, q.rows),
        }
        if op.weights:
            learned = [each.values().reshape(op.heads, -1) for each in (op.sinks, op.position_bias) if each]
            buffers["learned"] = self._gpu.upload(np.hstack(learned), "attention's sinks and biases")
        keys = min(op.window if op.window and op.causal else capacity.context, capacity.context)
        splits = min(ceil_div(keys, self._gpu.keys_per_split), _MAX_SPLITS)
        if splits > 1:
            size = 4 * _MAX_SPLIT_ROWS * op.heads * splits * (op.head_size + 2)
            if size not in self._split_results:
                self._split_results[size] = self._gpu.zeros(size, "attention's partial results")
            buffers["parts"] = self._split_results[size]
        for piece in pieces:

            def groups(tokens: int, outputs: int, count: int = piece.count) -> int:
                rows = self._row_count(q.rows, tokens, outputs)
                jobs = count * max_attention_jobs(rows, group_size, capacity)
                return jobs * splits if rows <= _MAX_SPLIT_ROWS else jobs

            self._launch(
                "attention",
                buffers | {"cache": piece.memory, "piece": piece.bounds},
                groups,
                threads=max(_THREADS, 1 << (heads.quads - 1).bit_length()),
                heads=heads,
                query_rows=query_rows,
                scale=float(op.scale),
                window=op.window,
                cap=op.cap and float(op.cap),
                causal=op.causal,
                has_sinks=bool(op.sinks),
                bias_width=op.position_bias.columns if op.position_bias else 0,
                splits=splits,
                max_split_rows=_MAX_SPLIT_ROWS,
            )

        def merge_groups(tokens: int, outputs: int) -> int:
            rows = self._row_count(q.rows, tokens, outputs)
            return ceil_div(rows * out.width, _THREADS) if rows <= _MAX_SPLIT_ROWS else 0

        if splits > 1:
            self._launch("merge", buffers, merge_groups, heads=heads, query_rows=query_rows, splits=splits)

    def _recurrent(self, op: Recurrent) -> None:
        shader = shader_for(op)
        width = op.out.width
        slot_bytes = 4 * shader.kept * width
        size = self._capacity.states * slot_bytes
        states = self._gpu.zeros(size, "one layer's recurrent states", "fewer --kv-cache-tokens")
        self.caches["recurrent"].append((states, slot_bytes))
        buffers = {name: self.memory[getattr(op, name)] for name in ("out", *op.input_fields)}
        buffers |= {
            "states": states,
            "runs": self.inputs.runs,
            "first_runs": self.inputs.first_runs,
            "learned": self._gpu.upload(shader.learned, "a recurrent layer's weights"),
        }
        sequences = self._capacity.sequences

        def groups(tokens: int, _: int) -> int:
            return ceil_div(min(tokens, sequences) * width, _THREADS)

        self._launch(shader.name, buffers, groups, width=width, kept=shader.kept, **shader.constants)

    def _launch(
        self, name: str, buffers: dict[str, Memory], groups: Workgroups, **constants: Hashable
    ) -> None:
        constants.setdefault("threads", _THREADS)
        self.launches.append(self.kernels.launch(name, buffers, groups, **constants))

    def _groups_for(self, rows: Rows, per_row: int) -> Workgroups:
        """Counts enough workgroups to give each row this many threads."""
        return lambda tokens, outputs: ceil_div(self._row_count(rows, tokens, outputs) * per_row, _THREADS)

    def _row_count(self, rows: Rows, tokens: int, outputs: int) -> int:
        if rows is Rows.ROUTES:
            return tokens * self.inputs.experts_used
        return outputs if rows is Rows.OUTPUTS else tokens

    def _allocate(self, buffer: Buffer) -> None:
        """Gives a buffer memory. That is reused only at the same width, so that its padding stays zero."""
        if free := self._free[buffer.rows, buffer.width]:
            self.memory[buffer] = free.pop()
        else:
            rows = self._row_count(buffer.rows, self._capacity.tokens, self._capacity.outputs)
            size = 4 * rows * padded(buffer.width)
            remedy = "a lower --max-num-seqs or --max-model-len"
            self.memory[buffer] = self._gpu.zeros(size, f"a step's rows of width {buffer.width:,}", remedy)

    def _release(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            self._free[buffer.rows, buffer.width].append(self.memory[buffer])


def _max_tiles(tokens: int, experts: int, used: int, tile: Tile) -> int:
    """Bounds the tiles of a step's routes. Each expert's last tile may not be full."""
    return min(tokens * used, tokens * used // tile.tokens + experts)
