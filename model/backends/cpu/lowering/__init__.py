"""Chooses the kernels for a plan's ops, and groups them into as few phases as their dependencies allow."""

from collections.abc import Hashable
from itertools import chain, groupby
from typing import assert_never, cast

import numpy as np

from octavo.model.backends.cpu.kernels import embed, experts, matmul, quantize, rowwise
from octavo.model.backends.cpu.kernels.attention import kv_cache
from octavo.model.backends.cpu.kernels.attention import paged as attention
from octavo.model.backends.cpu.lowering.collectives import Collectives
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.backends.cpu.runtime.program import Call, Phase, Program
from octavo.model.backends.cpu.weights import Weights
from octavo.model.backends.link import Link
from octavo.model.plan import Plan, ops
from octavo.model.plan.batch import Capacity
from octavo.model.plan.ops import Buffer, Op, Rope, Rows
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Floats


def lower(
    plan: Plan, capacity: Capacity, inputs: Inputs, weights: Weights, memory: Allocator, link: Link | None
) -> Program:
    lowering = _Lowering(capacity, inputs, weights, memory, link)
    for _, group in groupby(plan.ops, _stacking_key):
        lowering.add(list(group))
    return lowering.program


def _stacking_key(op: Op) -> Hashable:
    """Neighbouring linears with one input and one weight type, such as Q, K and V, become one matmul."""
    return (op.x, op.weight.type) if isinstance(op, ops.Linear) else op.out


class _Lowering:
    def __init__(
        self, capacity: Capacity, inputs: Inputs, weights: Weights, memory: Allocator, link: Link | None
    ) -> None:
        self.program = Program()
        self._collectives = Collectives(link, capacity, inputs, self.program, memory) if link else None
        self._capacity, self._inputs, self._weights, self._memory = capacity, inputs, weights, memory
        self._open: Rows | None = None  # set while the last phase has a job for each of these rows
        self._quantized: dict[Buffer, Buffer] = {}
        self._rope_tables: dict[Rope, Floats] = {}

    def add(self, group: list[Op]) -> None:
        op, inputs = group[0], self._inputs
        match op:
            case ops.Linear():
                return self._linears(cast(list[ops.Linear], group))
            case ops.Attention():
                return self._attention(op)
            case ops.Experts():
                return self._experts(op)
            case ops.AllReduce() | ops.Send() | ops.Receive() | ops.Gather():
                return self._collective(op)
            case ops.Embed():
                table, indices = self._weights.matrix(op.table), getattr(inputs, op.index)
                call = Call(embed.embed, (self._weights.layout(op.table),), (op.out, table, indices))
            case ops.Norm():
                affine = self._weights.vectors([op.weight, op.bias], [op.weight.columns] * 2)
                call = Call(
                    rowwise.norm, (op.x.width, op.weight.columns, op.eps, op.centered), (op.out, op.x, affine)
                )
            case ops.Rotary():
                constants = (op.x.width, op.head_size, len(op.rope.frequencies))
                angles = self._rope_table(op.rope)
                call = Call(rowwise.rotary, constants, (op.out, op.x, angles, inputs.positions))
            case ops.Activation():
                buffers = (op.out, op.x, op.up) if op.up else (op.out, op.x)
                call = Call(rowwise.activation, (op.x.width, op.function, op.up is not None), buffers)
            case ops.Scale():
                call = Call(rowwise.scale, (op.x.width, op.factor), (op.out, op.x))
            case ops.Add():
                call = Call(rowwise.add, (op.x.width,), (op.out, op.x, op.y))
            case ops.SelectRows():
                call = Call(rowwise.select_rows, (op.x.width,), (op.out, op.x, inputs.output_rows))
            case _:
                assert_never(op)
        return self._for_each_row(op.out.rows, call)

    def _for_each_row(self, rows: Rows, call: Call) -> None:
        """A row depends only on the same row of earlier calls, so they need no phase between them."""
        if self._open is not rows:
            self.program.phases.append(Phase([], self._inputs.row_count[rows]))
            self._open = rows
        self.program.phases[-1].calls.append(call)

    def _alone(self, phase: Phase) -> None:
        self.program.phases.append(phase)
        self._open = None

    def _collective(self, op: ops.Collective) -> None:
        assert self._collectives is not None
        for step in self._collectives.lower(op):
            if isinstance(step, Phase):
                self._alone(step)
            else:
                self._for_each_row(*step)

    def _linears(self, stack: list[ops.Linear]) -> None:
        weights, first = self._weights, stack[0]
        x, out = self._operands(first.x, {op.out: op.weight for op in stack})
        widths = [weights.padded_rows(op.weight) for op in stack]
        matrix, count = weights.matrix(*(op.weight for op in stack)), self._inputs.row_count[x.rows]
        bias = [weights.vectors([op.bias for op in stack], widths)] if any(op.bias for op in stack) else []
        call = Call(matmul.matmul, (weights.layout(first.weight), bool(bias)), (out, x, matrix, count, *bias))
        self._alone(Phase([call], count, per_slice=matmul.JOB_TOKENS, jobs_per_slice=len(matrix)))

    def _operands(self, x: Buffer, outputs: dict[Buffer, Tensor]) -> tuple[Buffer, Buffer]:
        """The input of one matmul with these weights stacked, and the output that holds all of theirs."""
        widths = [self._weights.padded_rows(weight) for weight in outputs.values()]
        out = Buffer("+".join(part.name for part in outputs), x.rows, sum(widths))
        for i, part in enumerate(outputs):
            self.program.parts[part] = (out, sum(widths[:i]))
        return x if next(iter(outputs.values())).type.is_float else self._quantize(x), out

    def _experts(self, op: ops.Experts) -> None:
        """Rows are copied into the order of their experts, so that each expert's weights are read once."""
        count, hidden, tokens = op.scores.width, op.gates[0].rows, self._capacity.tokens
        self.program.routes = max(self.program.routes, op.used)
        chosen, shares, places = (
            Buffer(name, Rows.TOKENS, op.used) for name in ("chosen", "shares", "places")
        )
        self._for_each_row(
            Rows.TOKENS, Call(experts.route, (count, op.used, op.normalized), (chosen, shares, op.scores))
        )

        sources = self._memory.zeros((tokens * op.used,), np.int32)
        tasks = self._memory.zeros((count + tokens * op.used // matmul.JOB_TOKENS, 3), np.int32)
        one, task_count = (self._memory.zeros((1,), np.int64) for _ in range(2))
        one[0], counts = (
            1,
            (self._inputs.row_count[Rows.TOKENS], self._inputs.row_count[Rows.ROUTES], task_count),
        )
        self._alone(
            Phase([Call(experts.sort, (count, op.used), (places, chosen, sources, tasks, *counts))], one)
        )

        def project(x: Buffer, outputs: dict[Buffer, tuple[Tensor, ...]]) -> None:
            firsts = {part: each[0] for part, each in outputs.items()}
            matrix = self._weights.matrix(*chain.from_iterable(zip(*outputs.values(), strict=True)))
            constants = (self._weights.layout(next(iter(firsts.values()))), len(matrix) // count)
            x, out = self._operands(x, firsts)
            call = Call(matmul.expert_matmul, constants, (out, x, matrix, tasks))
            self._alone(Phase([call], task_count, jobs_per_slice=len(matrix) // count))

        x, y = (Buffer(name, Rows.ROUTES, op.x.width) for name in ("routed", "down"))
        gate, up, activated = (Buffer(name, Rows.ROUTES, hidden) for name in ("gate", "up", "activated"))
        self._for_each_row(Rows.ROUTES, Call(rowwise.select_rows, (x.width,), (x, op.x, sources)))
        for _, stack in groupby({gate: op.gates, up: op.ups}.items(), lambda item: item[1][0].type):
            project(x, dict(stack))
        self._for_each_row(
            Rows.ROUTES, Call(rowwise.activation, (hidden, op.function, True), (activated, gate, up))
        )
        project(activated, {y: op.downs})
        self._for_each_row(
            Rows.TOKENS, Call(experts.combine, (y.width, op.used), (op.out, y, shares, places))
        )

    def _quantize(self, x: Buffer) -> Buffer:
        if x not in self._quantized:
            out = Buffer(f"{x.name} as int8", x.rows, x.width // quantize.BLOCK * quantize.RECORD_WORDS)
            self._for_each_row(x.rows, Call(quantize.quantize, (x.width,), (out, x)))
            self._quantized[x] = out
        return self._quantized[x]

    def _attention(self, op: ops.Attention) -> None:
        heads, inputs = kv_cache.Heads(op.heads, op.kv_heads, op.head_size, op.kv_type), self._inputs
        cache = self._memory.zeros((self._capacity.pages, op.kv_heads * 2 * heads.sheet_bytes), np.uint8)
        self.program.caches.append(cache)
        pages, runs = (inputs.tables, inputs.pages), inputs.runs(heads)
        self._for_each_row(
            Rows.TOKENS, Call(kv_cache.store_kv, (heads,), (cache, op.k, op.v, inputs.positions, *pages))
        )
        constants = heads, attention.Rules(op.scale, op.window, op.cap, op.causal)
        places = runs.parts, inputs.positions, inputs.ends
        call = Call(
            attention.attend, constants, (op.out, op.q, cache, *places, *pages, runs.bounds, runs.counts)
        )
        self._alone(Phase([call], runs.counts, jobs_per_slice=op.kv_heads))
        self._for_each_row(Rows.TOKENS, Call(attention.gather, constants, (op.out, *places, runs.counts)))

    def _rope_table(self, rope: Rope) -> Floats:
        if rope not in self._rope_tables:
            table = self._memory.zeros((self._capacity.context, 2, len(rope.frequencies)), np.float32)
            for start in range(0, len(table), 4096):  # in pieces, since the angles are float64
                piece = table[start : start + 4096]
                piece[...] = rope.table(start + np.arange(len(piece)))
            self._rope_tables[rope] = table
        return self._rope_tables[rope]
