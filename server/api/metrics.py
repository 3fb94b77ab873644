"""The Prometheus metrics. The engines' are read at each scrape, so they cost a step nothing.

`octavo_NAME` is the whole server's. One that has several models also has `octavo_model_NAME`, for each.
"""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from octavo.server.api.service import Service
from octavo.server.runtime.registry.served import ServedModel

_BUCKET_SECONDS = [round(digit * 10.0**power, 6) for power in range(-3, 3) for digit in (1, 2.5, 5)]
_GAUGES = {
    "requests_running": "Requests with a sequence in the batch.",
    "requests_waiting": "Other open requests.",
    "requests_paused": "Waiting requests whose clients are not reading.",
    "sequences_running": "Sequences in the batch.",
    "kv_pages": "Pages in the KV pool.",
    "kv_pages_used": "Pages that sequences hold.",
    "kv_pages_cached": "Pages that only the prefix cache keeps.",
    "cache_budget_bytes": "What the caches of all kinds may take together.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the sequences that have begun.",
    "prefix_hit_tokens": "Prompt tokens that were found cached.",
    "generated_tokens": "Tokens sampled.",
    "draft_tokens": "Tokens drafted.",
    "draft_tokens_accepted": "Drafted tokens that were right.",
    "preemptions": "Sequences set aside for lack of room.",
}
_MODEL_GAUGES = {
    "loaded": "1 while the model is in memory.",
    "memory_bytes": "The part of the budget that it holds, for its weights and full caches.",
}
_MODEL_COUNTERS = {"loads": "Times that the model has been loaded."}


class Metrics:
    def __init__(self, *, by_model: bool) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "octavo_requests", "Requests that have ended.", ["route", "status"], registry=self.registry
        )
        self.request_duration = self._histogram(
            "request_duration", "From arrival to the reply's end.", "route"
        )
        self.time_to_first_token = self._histogram("time_to_first_token", "From arrival to the first output.")
        self.inter_token_latency = self._histogram(
            "inter_token_latency", "From one output of a request to its next."
        )
        # With one model, these are in no registry, and so are never shown.
        registry = self.registry if by_model else None
        self.model_requests = Counter(
            "octavo_model_requests", "Requests that have ended.", ["model", "status"], registry=registry
        )
        self.model_time_to_first_token = Histogram(
            "octavo_model_time_to_first_token_seconds",
            "From arrival to the first output, with any wait for the model to load.",
            ["model"],
            registry=registry,
            buckets=_BUCKET_SECONDS,
        )

    def watch(self, service: Service) -> None:
        """Adds the engines' metrics, which exist only once they have started."""
        self.registry.register(_EngineCollector(service))

    def _histogram(self, name: str, description: str, *labels: str) -> Histogram:
        return Histogram(
            f"octavo_{name}_seconds", description, labels, registry=self.registry, buckets=_BUCKET_SECONDS
        )


class _EngineCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        """Yields the engines' metrics. It reads single numbers, which is safe beside their threads."""
        registry = self._service.registry
        # A model that is only lying in the cache has no series.
        models = [each for each in registry.known() if each.loads or each.waiters or each in registry.listed]
        figures = {model.name: self._figures(model) for model in models}
        totals = sum(figures.values(), Tally[str]())
        totals["requests_waiting"] = max(0, self._service.open_requests - totals["requests_running"])
        is_healthy = registry.fault is None
        yield GaugeMetricFamily(
            "octavo_engine_healthy", "1 while every engine can take requests.", is_healthy
        )
        for name, description in _GAUGES.items():
            yield GaugeMetricFamily(f"octavo_{name}", description, totals[name])
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(f"octavo_{name}", description, totals[name])
        yield from _disk_metrics(models, totals["kv_disk_pages_loaded"])
        yield _bytes_by_kind(models)
        if registry.has_several:
            budget = registry.loader.budget
            yield GaugeMetricFamily("octavo_memory_budget_bytes", "What all models may take.", budget)
            yield from _by_model(GaugeMetricFamily, _MODEL_GAUGES | _GAUGES, figures)
            yield from _by_model(CounterMetricFamily, _MODEL_COUNTERS | _COUNTERS, figures)

    def _figures(self, model: ServedModel) -> Tally[str]:
        figures = model.counts()
        figures.update(loads=model.loads, requests_waiting=self._service.waiting_requests(model))
        if model.runtime is not None:
            scheduler = model.runtime.engine.scheduler
            budget = scheduler.caches.budget
            pools = scheduler.caches.pools
            # With several kinds of cache, these gauges still say how full the one budget is.
            page_bytes = sum(pool.slot_bytes for kind, pool in pools.items() if kind != "recurrent")
            figures.update(
                loaded=1,
                memory_bytes=model.memory,
                requests_running=model.load.running,
                requests_paused=model.load.paused,
                sequences_running=len(scheduler.running),
                kv_pages=budget.size // page_bytes,
                kv_pages_used=budget.held // page_bytes,
                kv_pages_cached=budget.cached_bytes // page_bytes,
                cache_budget_bytes=budget.size,
            )
        return figures


def _by_model(
    family: type[GaugeMetricFamily | CounterMetricFamily],
    descriptions: dict[str, str],
    figures: dict[str, Tally[str]],
) -> Iterator[Metric]:
    for name, description in descriptions.items():
        metric = family(f"octavo_model_{name}", description, labels=["model"])
        for model_name, own in figures.items():
            metric.add_metric([model_name], own[name])
        yield metric


def _disk_metrics(models: list[ServedModel], pages_loaded: int) -> Iterator[Metric]:
    # Models that share the folder each count the others' files too.
    if sizes := [model.runtime.disk.bytes for model in models if model.runtime and model.runtime.disk]:
        yield GaugeMetricFamily("octavo_kv_disk_bytes", "The size of --kv-cache-dir.", max(sizes))
    if sizes or pages_loaded:
        yield CounterMetricFamily("octavo_kv_disk_pages_loaded", "Pages read back from it.", pages_loaded)


def _bytes_by_kind(models: list[ServedModel]) -> Metric:
    sizes: Tally[tuple[str, str]] = Tally()
    for runtime in filter(None, (model.runtime for model in models)):
        for kind, pool in runtime.engine.scheduler.caches.pools.items():
            sizes[kind, "used"] += pool.num_held * pool.slot_bytes
            sizes[kind, "cached"] += pool.num_cached * pool.slot_bytes
    metric = GaugeMetricFamily("octavo_cache_bytes", "What each kind of cache has.", labels=["kind", "state"])
    for labels, size in sizes.items():
        metric.add_metric(labels, size)
    return metric
