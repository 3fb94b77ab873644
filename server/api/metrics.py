"""The Prometheus metrics. The engine's are read at each scrape, so they cost a step nothing."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from octavo.server.api.service import Service

_BUCKET_SECONDS = [round(digit * 10.0**power, 6) for power in range(-3, 3) for digit in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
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

    def watch(self, service: Service) -> None:
        """Adds the engine's metrics, which exist only once it has started."""
        self.registry.register(_EngineCollector(service))

    def _histogram(self, name: str, description: str, *labels: str) -> Histogram:
        return Histogram(
            f"octavo_{name}_seconds", description, labels, registry=self.registry, buckets=_BUCKET_SECONDS
        )


class _EngineCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        """Yields the engine's metrics. It reads single numbers, which is safe beside the engine's thread."""
        service = self._service
        engine = service.runtime.engine
        scheduler = engine.scheduler
        budget = scheduler.caches.budget
        pools = scheduler.caches.pools
        # With several kinds of cache, these gauges still say how full the one budget is.
        page_bytes = sum(pool.slot_bytes for kind, pool in pools.items() if kind != "recurrent")
        load = service.async_engine.load
        gauges = {
            "engine_healthy": ("1 while the engine can take requests.", service.async_engine.fault is None),
            "requests_running": ("Requests with a sequence in the batch.", load.running),
            "requests_waiting": ("Other open requests.", max(0, service.open_requests - load.running)),
            "requests_paused": ("Waiting requests whose clients are not reading.", load.paused),
            "sequences_running": ("Sequences in the batch.", len(scheduler.running)),
            "kv_pages": ("Pages in the KV pool.", budget.size // page_bytes),
            "kv_pages_used": ("Pages that sequences hold.", budget.held // page_bytes),
            "kv_pages_cached": ("Pages that only the prefix cache keeps.", budget.cached_bytes // page_bytes),
            "cache_budget_bytes": ("What the caches of all kinds may take together.", budget.size),
        }
        counters = {
            "prompt_tokens": ("Prompt tokens of the sequences that have begun.", scheduler.prompt_tokens),
            "prefix_hit_tokens": ("Prompt tokens that were found cached.", scheduler.cached_tokens),
            "generated_tokens": ("Tokens sampled.", engine.generated),
            "draft_tokens": ("Tokens drafted.", engine.drafted),
            "draft_tokens_accepted": ("Drafted tokens that were right.", engine.accepted),
            "preemptions": ("Sequences set aside for lack of room.", scheduler.preemptions),
        }
        if (disk := service.runtime.disk) is not None:
            gauges["kv_disk_bytes"] = "The size of --kv-cache-dir.", disk.bytes
            counters["kv_disk_pages_loaded"] = "Pages read back from it.", disk.loaded
        for name, (description, value) in gauges.items():
            yield GaugeMetricFamily(f"octavo_{name}", description, value)
        for name, (description, value) in counters.items():
            yield CounterMetricFamily(f"octavo_{name}", description, value)
        by_kind = GaugeMetricFamily(
            "octavo_cache_bytes", "What each kind of cache has.", labels=["kind", "state"]
        )
        for kind, pool in pools.items():
            by_kind.add_metric([kind, "used"], pool.num_held * pool.slot_bytes)
            by_kind.add_metric([kind, "cached"], pool.num_cached * pool.slot_bytes)
        yield by_kind
