"""Chooses the type of the KV cache."""

from octavo.model.errors import ModelError
from octavo.model.plan import Plan, ops
from octavo.model.plan.int8_attention import HEAD_MULTIPLE, rotation_size
from octavo.model.plan.kv_types import KvType

_LEAST_ROTATION = 64  # a shorter one spreads an outlier over too few elements


def suits_int8(plan: Plan) -> bool:
    """Says whether a plan is like those on which the int8 cache was measured to cost little accuracy.

    A score's error grows with the lengths of its query and key. A bias or a norm's weights can make every key
    long in the same direction, which the softmax ignores and rounding does not. So each key must come
    straight from a matrix with no bias, through RoPE at most. That matrix must be quantized, since whoever
    keeps the weights in floats wants no rounding.
    """
    makers = {op.out: op for op in plan.ops}

    def suits(attention: ops.Attention) -> bool:
        maker = makers[attention.k]
        if isinstance(maker, ops.Rotary):
            maker = makers[maker.x]
        is_plain = isinstance(maker, ops.Linear) and maker.bias is None and not maker.weight.type.is_float
        return is_plain and rotates_well(attention)

    return plan.generates and all(map(suits, plan.attentions()))


def rotates_well(attention: ops.Attention) -> bool:
    """Says whether int8's rotation spreads an outlier over enough of a head."""
    return rotation_size(attention.head_size) >= _LEAST_ROTATION


def with_checked_kv_type(plan: Plan, kv_type: KvType) -> Plan:
    """Gives every KV cache this type, or refuses a model whose heads it cannot hold."""
    for op in plan.attentions():
        if kv_type == "int8" and op.head_size % HEAD_MULTIPLE:
            cause = f"unsupported head size {op.head_size}, not a multiple of {HEAD_MULTIPLE}; use f16 or q8"
            raise ModelError("--kv-cache-dtype int8", cause)
    return plan.with_kv_type(kv_type)
