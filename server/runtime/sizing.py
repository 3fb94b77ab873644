"""Sizes the KV pool, the context and the batch from the model, the settings and the memory at hand."""

from octavo.model.plan import Plan
from octavo.model.plan.batch import PAGE_SIZE, Capacity, pages_for
from octavo.model.plan.ops import Experts, Linear
from octavo.server.errors import SettingsError
from octavo.server.settings import EngineSettings

_STEP_TOKENS = 512  # a longer step is no quicker for each token
_SPARE_OUTPUTS = 32  # rows of logits beyond one for each sequence
_USUAL_POOL_BYTES = 4 << 30  # the prefix cache fills whatever it is given, so it is not given everything
_GPU_POOL_BYTES = 1 << 30  # WebGPU does not tell how much memory there is, and takes a pool's all at once


def plan_capacity(plan: Plan, settings: EngineSettings, memory: int) -> Capacity:
    """One sequence of the whole context always fits the pool."""
    context, sequences = settings.max_model_len or plan.context_length, settings.max_num_seqs
    if context > plan.context_length:
        raise SettingsError(
            f"--max-model-len {context:,} exceeds the model's context of {plan.context_length:,}"
        )
    weights = sum(4 * t.rows * t.columns if settings.backend == "numpy" else t.nbytes for t in plan.tensors())
    page_bytes, spare = PAGE_SIZE * plan.kv_bytes_per_token, memory - weights

    if settings.kv_cache_tokens:
        pages = pages_for(settings.kv_cache_tokens)
    else:
        share = min(spare, 2 * _GPU_POOL_BYTES) if settings.backend == "webgpu" else spare
        usual = min(min(share // 4, _USUAL_POOL_BYTES) // page_bytes, sequences * pages_for(context))
        one_sequence = pages_for(context)
        pages = max(
            1, usual, one_sequence if settings.max_model_len else min(one_sequence, share // 2 // page_bytes)
        )
    if pages * page_bytes > spare:
        way_out = (
            "a smaller model or --quantization" if spare < page_bytes else "fewer tokens in the KV cache"
        )
        raise SettingsError(
            f"not enough memory: the weights take {in_units(weights)} and a KV cache of "
            f"{pages * PAGE_SIZE:,} tokens {in_units(pages * page_bytes)}, but {in_units(memory)} is "
            f"available; try {way_out}"
        )
    if settings.max_model_len and pages < pages_for(context):
        raise SettingsError(
            f"--max-model-len {context:,} exceeds --kv-cache-tokens {settings.kv_cache_tokens:,}"
        )
    context = min(context, pages * PAGE_SIZE)
    tokens = (_STEP_TOKENS if plan.causal else max(_STEP_TOKENS, context)) + sequences
    return Capacity(
        tokens=tokens,
        outputs=_SPARE_OUTPUTS + sequences if plan.causal else tokens,
        sequences=sequences,
        context=context,
        pages=pages,
    )


def doubling_depth(plan: Plan) -> float:
    """Roughly where attention costs a token as much as the weights do. Its products take twice as long."""
    weights = sum(op.weight.rows * op.weight.columns for op in plan.ops if isinstance(op, Linear))
    weights += sum(3 * op.used * op.x.width * op.gates[0].rows for op in plan.ops if isinstance(op, Experts))
    return weights / sum(2 * 2 * op.q.width for op in plan.attentions())


def in_units(size: int) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"
