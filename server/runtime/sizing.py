"""Sizes the caches, the context and the batch from the model, the settings and the memory at hand."""

from bisect import bisect_right
from fractions import Fraction

from octavo.model.plan import Plan
from octavo.model.plan.batch import PAGE_SIZE, Capacity, pages_for
from octavo.model.plan.caches import KvCache
from octavo.server.errors import SettingsError
from octavo.server.settings import EngineSettings

_STEP_TOKENS = 512  # a longer step is no quicker for each token
_SHORTEST_STEP = 256  # a shorter one is markedly slower
_LONG_SEQUENCE = 16_000  # tokens
_SPARE_OUTPUTS = 32  # rows of logits beyond one for each sequence
_USUAL_POOL_BYTES = 4 << 30  # the prefix cache fills whatever it is given, so it is not given everything
_GPU_POOL_BYTES = 1 << 30  # WebGPU does not tell how much memory there is, and takes a pool's all at once
# Its own, and snapshots: after its system prompt, two at its prompt's end, and one at its reply's end.
_STATES_FOR_A_SEQUENCE = 5


def plan_capacity(
    plan: Plan,
    settings: EngineSettings,
    memory: int,
    shard: Plan | None = None,
    *,
    address_space: int | None = None,
    shortest_step: int = 0,
) -> Capacity:
    """Sizes the caches and the batch for `memory` bytes. One sequence of the whole context always fits.

    With a `shard`, the memory holds only that part of the plan. The budget is still the whole model's.

    Each kind of cache reserves addresses for the whole budget. Where `address_space` has too few, the kinds
    are sized as on a GPU, whose buffers take all that they reserve.

    A step has room for at least `shortest_step` prompt tokens.
    """
    capacity = _capacity(
        plan, settings, memory, shard, shortest_step, shares_memory=settings.backend != "webgpu"
    )
    if address_space is None:
        return capacity
    held = shard or plan
    reserved = sum(cache.slot_bytes * capacity.slots(capacity.kind_of(cache)) for cache in held.caches)
    if resident_weight_bytes(held, settings.backend) + reserved <= address_space:
        return capacity
    return _capacity(plan, settings, memory, shard, shortest_step, shares_memory=False)


def _capacity(
    plan: Plan,
    settings: EngineSettings,
    memory: int,
    shard: Plan | None,
    shortest_step: int,
    *,
    shares_memory: bool,
) -> Capacity:
    """`shares_memory` says whether a slot that one kind of cache gives back makes room for another's."""
    context = settings.max_model_len or plan.context_length
    if context > plan.context_length:
        raise SettingsError(
            f"--max-model-len {context:,} exceeds the model's context of {plan.context_length:,}"
        )
    if not plan.causal and not settings.max_model_len:
        context = min(context, _longest_input(plan, memory))
    frees_windows = plan.causal and shares_memory  # or a pool of window pages would cost as much again
    window = _longest_window(plan, context) if frees_windows else None
    batch = _batch_capacity(plan, settings, context, window, shortest_step)
    sizes = CacheSizes(plan, batch)
    weight_bytes = resident_weight_bytes(shard or plan, settings.backend)
    footprint = _footprint(shard or plan, batch, sizes, shares_memory)
    free_bytes = (memory - weight_bytes) // footprint

    if settings.kv_cache_tokens:
        budget = sizes.of_tokens(settings.kv_cache_tokens)
    else:
        budget = _default_budget(settings, context, free_bytes, sizes, footprint)
    if budget > free_bytes:
        has_room = free_bytes >= sizes.of_sequence(1)
        remedy = "fewer tokens in the KV cache" if has_room else "a smaller model or --quantization"
        tokens = settings.kv_cache_tokens or sizes.longest_sequence(budget, context)
        raise SettingsError(
            f"not enough memory: the weights take {format_bytes(weight_bytes)} and a KV cache of "
            f"{pages_for(tokens) * PAGE_SIZE:,} tokens {format_bytes(int(budget * footprint))}, but "
            f"{format_bytes(memory)} is available; try {remedy}"
        )
    if settings.max_model_len and budget < sizes.of_sequence(context):
        raise SettingsError(
            f"--max-model-len {context:,} exceeds --kv-cache-tokens {settings.kv_cache_tokens:,}"
        )
    batch = _batch_capacity(plan, settings, sizes.longest_sequence(budget, context), window, shortest_step)
    return batch.with_budget(budget, sizes.slot_bytes)


class CacheSizes:
    """Converts between tokens and the bytes that they take in a model's caches."""

    def __init__(self, plan: Plan, capacity: Capacity) -> None:
        self.slot_bytes = capacity.slot_bytes(plan.caches)
        self._most_window_pages = capacity.most_window_pages
        self._full = self.slot_bytes["full"]
        self._window = self.slot_bytes.get("window", 0)
        self._states = _STATES_FOR_A_SEQUENCE * self.slot_bytes.get("recurrent", 0)

    def of_tokens(self, tokens: int) -> int:
        """Counts the bytes for this many tokens in every layer, and for one sequence's states."""
        return pages_for(tokens) * (self._full + self._window) + self._states

    def of_sequence(self, tokens: int) -> int:
        """Counts the bytes for one sequence, whose windows let go of its early tokens."""
        pages = pages_for(tokens)
        return pages * self._full + min(pages, self._most_window_pages) * self._window + self._states

    def longest_sequence(self, budget: int, most: int) -> int:
        return bisect_right(range(1, most + 1), budget, key=self.of_sequence)


def _batch_capacity(
    plan: Plan, settings: EngineSettings, context: int, window: int | None, shortest_step: int
) -> Capacity:
    """Gives a capacity that has no slots yet."""
    sequences = settings.max_num_seqs
    # An encoder's input cannot be chunked, and each of its rows may be pooled.
    tokens = _step_tokens(plan, window, sequences) if plan.causal else max(_STEP_TOKENS, context)
    tokens = max(tokens, shortest_step) + sequences
    outputs = _SPARE_OUTPUTS + sequences if plan.causal else tokens
    return Capacity(tokens, outputs, sequences, context, pages=0, window=window)


def _step_tokens(plan: Plan, window: int | None, sequences: int) -> int:
    """Shortens the step if the window pages that it passes through would add a fifth to a long sequence."""
    caches = [cache for cache in plan.caches if isinstance(cache, KvCache)]
    windowed = sum(cache.bytes_per_token for cache in caches if window and cache.window)
    if not window or not windowed:
        return _STEP_TOKENS
    needed = (plan.kv_bytes_per_token - windowed) * _LONG_SEQUENCE + windowed * window
    # The window is rounded to pages at both ends, and a resume point keeps one more.
    most = needed // 5 // windowed - 3 * PAGE_SIZE - sequences
    return min(_STEP_TOKENS, max(_SHORTEST_STEP, most // 64 * 64))


def _longest_input(plan: Plan, memory: int) -> int:
    """Estimates how many tokens' activations fit in a quarter of the memory, for an encoder's one step."""
    widest_op = max(op.out.width + sum(buffer.width for buffer in op.inputs) for op in plan.ops)
    return max(_STEP_TOKENS, memory // 4 // (4 * widest_op))


def _longest_window(plan: Plan, context: int) -> int | None:
    """Finds the longest sliding window that a sequence can outgrow."""
    windows = [cache.window for cache in plan.caches if isinstance(cache, KvCache) and cache.window]
    return max((window for window in windows if window < context), default=None)


def resident_weight_bytes(plan: Plan, backend: str) -> int:
    if backend == "numpy":  # which holds every weight as float32
        return sum(4 * tensor.rows * tensor.columns for tensor in plan.resident_tensors())
    return sum(tensor.nbytes for tensor in plan.resident_tensors())


def cache_bytes(plan: Plan, capacity: Capacity) -> int:
    """Counts the bytes that the caches take when they are full."""
    return capacity.cache_bytes or capacity.pages * capacity.slot_bytes(plan.caches)["full"]


def _footprint(held: Plan, capacity: Capacity, sizes: CacheSizes, shares_memory: bool) -> Fraction:
    """Bounds the bytes that this process needs for each byte of the budget, given its part of the plan.

    Any one kind may come to fill the budget, and unless they share memory, each keeps that much all the time.
    """
    shares = [
        Fraction(sum(cache.slot_bytes for cache in held.caches if capacity.kind_of(cache) == kind), whole)
        for kind, whole in sizes.slot_bytes.items()
    ]
    return max(shares) if shares_memory else sum(shares, Fraction())


def _default_budget(
    settings: EngineSettings, context: int, free_bytes: int, sizes: CacheSizes, footprint: Fraction
) -> int:
    """Gives the caches a quarter of the free memory, or up to half if one sequence needs that.

    A context that the user has set gets its bytes whatever they come to.
    """
    if settings.backend == "webgpu":
        free_bytes = min(free_bytes, 2 * _GPU_POOL_BYTES // footprint)
    every_sequence = settings.max_num_seqs * sizes.of_tokens(context)
    usual = min(free_bytes // 4, _USUAL_POOL_BYTES // footprint, every_sequence)
    one_sequence = sizes.of_sequence(context)
    if not settings.max_model_len:
        one_sequence = min(one_sequence, free_bytes // 2)
    return max(sizes.of_sequence(1), usual, one_sequence)


def format_bytes(size: int) -> str:
    """Formats a number of bytes as kB, MB or GB."""
    if size < 50_000:  # which would be 0.0 MB
        return f"{size / 1e3:.1f} kB"
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"
