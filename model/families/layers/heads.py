"""Builds the layers that follow pooling: Dense modules, and the classifiers that pool first."""

from dataclasses import replace
from itertools import count, takewhile

from octavo.model.errors import ModelError
from octavo.model.plan import Plan
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.head import Head
from octavo.model.plan.ops import Buffer, Nonlinearity, Rows
from octavo.model.weights.checkpoint import Checkpoint, Readout

_DENSE_ACTIVATIONS: tuple[Nonlinearity, ...] = ("identity", "tanh", "relu", "gelu", "silu", "sigmoid")


def pooling_first(plan: Plan, pooling: str) -> Plan:
    """Moves the ops that follow the hidden states into a head, for a classifier that pools before them."""
    end = 1 + [op.out for op in plan.ops].index(plan.hidden)
    return replace(plan, ops=plan.ops[:end], label_head=Head(plan.hidden, plan.ops[end:], pooling))


def with_dense_modules(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """Adds any Dense modules of sentence-transformers, each a linear layer and an activation."""
    names = list(takewhile(lambda name: f"{name}.weight" in checkpoint, map(Readout.dense_name, count())))
    if not names:
        return plan
    activations = checkpoint.readout.dense_activations or ("identity",) * len(names)
    ops = PlanBuilder()
    pooled = Buffer("pooled", Rows.OUTPUTS, plan.hidden.width)
    x = pooled
    for name, activation in zip(names, activations, strict=True):
        if activation not in _DENSE_ACTIVATIONS:
            raise ModelError(checkpoint.source, f"unsupported activation {activation:.40} in a Dense module")
        outputs = checkpoint.tensors[f"{name}.weight"].rows
        weight = checkpoint.tensor(f"{name}.weight", outputs, x.width)
        x = ops.linear(x, weight, checkpoint.optional(f"{name}.bias", outputs))
        if activation != "identity":
            x = ops.activation(activation, x)
    return replace(plan, embedding_head=Head(pooled, ops.finish(1).ops))
