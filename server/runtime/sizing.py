"""Sizes the KV pool, the context and the batch from the model, the settings and the memory at hand."""

from octavo.model.plan import Plan
from octavo.model.plan.batch import PAGE_SIZE, Capacity, pages_for
from octavo.server.errors import SettingsError
from octavo.server.settings import EngineSettings

_STEP_TOKENS = 512  # a longer step is no quicker for each token
_SPARE_OUTPUTS = 32  # rows of logits beyond one for each sequence
_USUAL_POOL_BYTES = 4 << 30  # the prefix cache fills whatever it is given, so it is not given everything
_GPU_POOL_BYTES = 1 << 30  # WebGPU does not tell how much memory there is, and takes a pool's all at once


def plan_capacity(plan: Plan, settings: EngineSettings, memory: int) -> Capacity:
    """Sizes the KV pool and the batch for `memory` bytes. One sequence of the whole context always fits."""
    context = settings.max_model_len or plan.context_length
    if context > plan.context_length:
        raise SettingsError(
            f"--max-model-len {context:,} exceeds the model's context of {plan.context_length:,}"
        )
    weight_bytes = _weight_bytes(plan, settings.backend)
    free_bytes = memory - weight_bytes
    page_bytes = PAGE_SIZE * plan.kv_bytes_per_token

    if settings.kv_cache_tokens:
        pages = pages_for(settings.kv_cache_tokens)
    else:
        pages = _default_pages(settings, context, free_bytes, page_bytes)
    if pages * page_bytes > free_bytes:
        has_room = free_bytes >= page_bytes
        remedy = "fewer tokens in the KV cache" if has_room else "a smaller model or --quantization"
        raise SettingsError(
            f"not enough memory: the weights take {format_bytes(weight_bytes)} and a KV cache of "
            f"{pages * PAGE_SIZE:,} tokens {format_bytes(pages * page_bytes)}, but {format_bytes(memory)} is "
            f"available; try {remedy}"
        )
    if settings.max_model_len and pages < pages_for(context):
        raise SettingsError(
            f"--max-model-len {context:,} exceeds --kv-cache-tokens {settings.kv_cache_tokens:,}"
        )
    context = min(context, pages * PAGE_SIZE)
    sequences = settings.max_num_seqs
    # An encoder's input cannot be chunked, and each of its rows may be pooled.
    tokens = (_STEP_TOKENS if plan.causal else max(_STEP_TOKENS, context)) + sequences
    return Capacity(
        tokens=tokens,
        outputs=_SPARE_OUTPUTS + sequences if plan.causal else tokens,
        sequences=sequences,
        context=context,
        pages=pages,
    )


def _weight_bytes(plan: Plan, backend: str) -> int:
    if backend == "numpy":  # which holds every weight as float32
        return sum(4 * tensor.rows * tensor.columns for tensor in plan.tensors())
    return sum(tensor.nbytes for tensor in plan.tensors())


def _default_pages(settings: EngineSettings, context: int, free_bytes: int, page_bytes: int) -> int:
    """Gives the KV pool a quarter of the free memory, or up to half if one sequence needs that.

    A context that the user has set gets its pages whatever they take.
    """
    if settings.backend == "webgpu":
        free_bytes = min(free_bytes, 2 * _GPU_POOL_BYTES)
    usual = min(free_bytes // 4, _USUAL_POOL_BYTES) // page_bytes
    usual = min(usual, settings.max_num_seqs * pages_for(context))
    one_sequence = pages_for(context)
    if not settings.max_model_len:
        one_sequence = min(one_sequence, free_bytes // 2 // page_bytes)
    return max(1, usual, one_sequence)


def format_bytes(size: int) -> str:
    """Formats a number of bytes as MB or GB."""
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"
