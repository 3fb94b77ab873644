"""Shards of every family against the whole plan, with threads for ranks and the reference back end."""

import queue
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from octavo.model.backends.reference import ReferenceBackend
from octavo.model.distributed.sharding import Layout, check_layout, shard_of
from octavo.model.errors import ModelError
from octavo.model.loader import load_model
from octavo.model.plan.batch import Chunk
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import AllReduce, Attention, CausalConv, MappedEmbed, Norm, Rotary, SharedAttention
from octavo.model.weights.types import WEIGHT_TYPES
from tests.support import tiny
from tests.support.backends import one_sequence
from tests.support.ops import VOCABULARY, normal, rows, stored, tensor
from tests.support.real import SMOLLM

CAPACITY = replace(one_sequence(32), window=16, window_pages=2)


class QueueLink:
    def __init__(self, rank, queues):
        self.rank = rank
        self._queues = queues

    def transfer(self, sends, receives):
        for rank, sent in sends.items():
            self._queues[self.rank, rank].put(sent.copy())
        for rank, box in receives.items():
            arrived = self._queues[rank, self.rank].get(timeout=20)
            assert arrived.shape == box.shape
            box[...] = arrived


def steps(plan, vocab_size):
    tokens = [token % vocab_size for token in tiny.tokens(20)] + [0, vocab_size - 1]
    spans = [(0, 9, 0), (9, 21, 5), (21, 22, 1)] if plan.causal else [(0, 22, 22)]
    return [
        Chunk(tokens[start:stop], start, [1, 0], outputs, window_pages=[0, 1])
        for start, stop, outputs in spans
    ]


def assert_same(plan, layout):
    queues = {pair: queue.SimpleQueue() for pair in product(range(layout.size), repeat=2)}

    def run(backend, local_chunk=lambda chunk: chunk):
        chunks = steps(plan, plan.vocab_size)
        return np.concatenate([np.c_[backend.forward([local_chunk(c)]), backend.hidden()] for c in chunks])

    def rank(number):
        shard = shard_of(plan, layout, number)
        return run(ReferenceBackend(shard.plan, CAPACITY, QueueLink(number, queues)), shard.local_chunk)

    with ThreadPoolExecutor(layout.size) as pool:
        actual, *_ = pool.map(rank, range(layout.size))
    expected = run(ReferenceBackend(plan, CAPACITY))
    assert np.abs(actual - expected).max() < 1e-4 * expected.std()
    assert all(each.empty() for each in queues.values())


def normalizes_heads_together(plan):
    """Whether a norm of the queries or the keys is wider than a head. Those heads must stay on one rank."""
    head_sizes = {op.x: op.head_size for op in plan.ops if isinstance(op, Rotary)}
    norms = [op for op in plan.ops if isinstance(op, Norm) and op.out in head_sizes]
    return any(op.size > head_sizes[op.out] for op in norms)


@pytest.mark.parametrize("case", tiny.families())
def test_every_family_splits_or_says_why_not(tmp_path, case):
    plan = load_model(str(tiny.write_model(tmp_path, case)), "none", kv_type="f32").plan
    shared = {op.source for op in plan.ops if isinstance(op, SharedAttention)}
    split = [op for op in plan.attentions() if op.out.name not in shared]
    kv_heads = 1 if normalizes_heads_together(plan) else min(op.kv_heads for op in split)
    assert_same(plan, Layout(kv_heads, 1))
    assert_limit(plan, Layout(kv_heads + 1, 1), kv_heads)
    if shared:
        with pytest.raises(ModelError, match=r"^--pipeline-parallel-size 2: unsupported op SharedAttention,"):
            check_layout(plan, Layout(1, 2))
        return
    layers = sum(isinstance(op, Attention | CausalConv) for op in plan.ops)  # each has one or the other
    if case.startswith("embeddinggemma2"):  # each of its layers reads a projection of the embedding
        with pytest.raises(ModelError, match="need more than the previous layer's output"):
            check_layout(plan, Layout(1, 2))
        layers = 1
    for layout in {Layout(1, layers), Layout(min(2, kv_heads), min(2, layers))}:
        assert_same(plan, layout)
    assert_limit(plan, Layout(1, layers + 1), layers)


def assert_limit(plan, layout, most):
    with pytest.raises(ModelError, match=f"sizes 1 to {most} work" if most > 1 else "only size 1"):
        check_layout(plan, layout)


def test_a_convolutions_state_is_divided_and_a_delta_rules_is_not(tmp_path):
    for case, share in [("lfm2", 0.5), ("qwen3_5", 1)]:
        plan = load_model(str(tiny.write_model(tmp_path / case, case)), "none").plan
        whole, held = (CAPACITY.slot_bytes(each.caches) for each in (plan, shard_of(plan, Layout(2), 1).plan))
        assert (held["recurrent"], held["full"]) == (share * whole["recurrent"], whole["full"] / 2)


@pytest.mark.parametrize(("name", "most"), [("Q8_0", 6), ("Q4_K", 3)])
def test_uneven_splits_fall_on_blocks(name, most):
    """Six KV heads make 768 columns, which are three blocks of Q4_K."""
    b = PlanBuilder()
    kind = WEIGHT_TYPES[name]

    def linear(x, label, outputs):
        weight = stored(label, kind, outputs, x.width)
        blocks = weight.read(0, outputs).reshape(-1).view(kind.block)
        for field in {"d", "dmin"} & set(kind.block.names):
            blocks[field] *= 2e-4
        return b.linear(x, weight)

    x = rows(b, "x", 256)
    x = b.add(
        x,
        linear(b.attention(linear(x, "q", 768), linear(x, "k", 384), linear(x, "v", 384), 64, 0.1), "o", 256),
    )
    b.select_rows(
        b.add(x, linear(b.activation("silu", linear(x, "gate", 1792), linear(x, "up", 1792)), "down", 256))
    )
    plan = b.finish(32).with_kv_type("f32")
    for size in range(2, most + 1):
        assert_same(plan, Layout(size))
    with pytest.raises(ModelError, match=f"sizes 1 to {most} work"):
        check_layout(plan, Layout(most + 1))


def test_heads_that_are_normalized_together_are_not_split():
    b = PlanBuilder()
    x = rows(b, "x", 64)
    q, k, v = (b.linear(x, tensor(normal(name, 64, 64))) for name in "qkv")
    q = b.norm(q, tensor(normal("q_norm", 64)), None, 1e-6, centered=False)
    b.select_rows(b.linear(b.attention(q, k, v, 16, 0.25), tensor(normal("o", 64, 64))))
    with pytest.raises(ModelError, match=r"normalized together.*only size 1 works"):
        check_layout(b.finish(32), Layout(2))


def project(b, x, name, outputs):
    return b.linear(x, tensor(normal(name, outputs, x.width) / 8))


def test_weights_and_gates_of_each_head_go_with_their_heads():
    b = PlanBuilder()
    x = rows(b, "x", 64)
    q, k, v, gate = (project(b, x, name, n) for name, n in zip("qkvg", (96, 48, 48, 6), strict=True))
    q = b.scale_by_position(b.norm(q, tensor(normal("q_norm", 96)), None, 1e-6, size=16), 0.5, 7)
    learned = {"sinks": tensor(normal("sinks", 6)), "position_bias": tensor(normal("bias", 6, 9))}
    attended = b.attention(q, k, b.norm(v, None, None, 1e-6, size=16), 16, 0.25, **learned)
    b.select_rows(b.add(x, project(b, b.activation("sigmoid", gate, attended), "o", 64)))
    plan = b.finish(32).with_kv_type("f32")
    assert_same(plan, Layout(2))
    assert [shard_of(plan, Layout(2), rank).plan.attentions()[0].heads for rank in range(2)] == [2, 4]


def test_shared_pages_stay_whole_and_a_mapped_table_is_split_by_tokens():
    b = PlanBuilder()
    x = rows(b, "x", 64)
    x = b.add(x, b.append(MappedEmbed(b.like(x, "mapped"), tensor(normal("table", VOCABULARY, 64)))))
    for layer in range(2):
        attended = b.attention(*(project(b, x, f"{name}{layer}", 32) for name in "qkv"), 16, 0.25)
        x = b.add(x, project(b, attended, f"o{layer}", 64))
    shared = b.append(SharedAttention(b.like(attended, "shared"), project(b, x, "q", 32), attended.name))
    b.select_rows(b.add(x, project(b, shared, "o", 64)))
    plan = b.finish(32).with_kv_type("f32")
    assert_same(plan, Layout(2))
    assert [op.kv_heads for op in shard_of(plan, Layout(2), 1).plan.attentions()] == [1, 2]


def test_an_mlp_stays_whole_if_more_than_its_linears_lead_in_or_out():
    b = PlanBuilder()
    x = rows(b, "x", 64)
    gated = b.activation("gelu", project(b, x, "gate", 32), b.slice_columns(x, 16, 32))
    x = b.add(x, project(b, gated, "gated", 64))
    read_twice = b.activation("silu", project(b, x, "up", 64))
    x = b.add(read_twice, project(b, read_twice, "down", 64))
    for layer in range(3):  # the second linear ends a region, and so cannot start one
        x = b.activation("tanh", project(b, x, f"chained {layer}", 64))
    b.select_rows(x)
    assert_same(b.finish(32), Layout(2))


def test_a_real_models_weights_are_shared_out():
    plan = load_model(SMOLLM).plan
    total = sum(tensor.nbytes for tensor in plan.tensors())
    for layout in (Layout(2, 1), Layout(1, 2)):
        shards = [shard_of(plan, layout, rank).plan for rank in range(2)]
        held = [sum(tensor.nbytes for tensor in shard.tensors()) / total for shard in shards]
        assert max(held) < 0.55 and sum(held) < 1.01
        assert sum(shard.kv_bytes_per_token for shard in shards) == plan.kv_bytes_per_token
    reductions = [op for op in shard_of(plan, Layout(3), 1).plan.ops if isinstance(op, AllReduce)]
    assert len(reductions) == 1 + 2 * 30  # the embedding's, and two for each layer
