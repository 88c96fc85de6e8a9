"""Prometheus metrics."""

import time
from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class Metrics:
    """The counters, histograms and gauges that /metrics reports."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="bonsai", registry=self.registry)
        timer = partial(Histogram, namespace="bonsai", registry=self.registry, buckets=_SECONDS)
        self.requests = counter("requests", "HTTP requests", ["route", "status"])
        self._prompt = counter("prompt_tokens", "Tokens in prompts")
        self._cached = counter("cached_tokens", "Prompt tokens found in the prefix cache")
        self._hits = counter("cache_hits", "Prompts that reused a prefix")
        self._generated = counter("generated_tokens", "Tokens generated")
        self._wait = timer("queue_wait_seconds", "From arrival to admission")
        self._first = timer("time_to_first_token_seconds", "From arrival to the first token")
        self._between = timer("time_between_tokens_seconds", "From one token to the next")

    def watch(self, engine: Engine) -> None:
        """Add the gauges that read the engine's state."""
        core, pool = engine.core, engine.core.pool

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(name, text, namespace="bonsai", registry=self.registry).set_function(read)

        def queued() -> int:
            return sum(not request.pages for request in core.requests)

        gauge("active_requests", "Replies running or queued", lambda: len(core.requests))
        gauge("queued_requests", "Replies without pages", queued)
        gauge("kv_used_bytes", "KV pages that requests hold", lambda: pool.held_bytes)
        gauge("kv_cached_bytes", "KV pages kept for reuse", lambda: pool.cache.size)
        gauge("kv_capacity_bytes", "The most that KV pages may take", lambda: pool.capacity)

    def count_embedded(self, tokens: int) -> None:
        self._prompt.inc(tokens)

    def count_token(self, generation: Generation, arrived: float, previous: float | None) -> float:
        """Count a token, and return its time. `previous` is the time of the token before."""
        now = time.perf_counter()
        self._generated.inc()
        if previous is not None:
            self._between.observe(now - previous)
            return now
        self._first.observe(now - arrived)
        self._wait.observe((generation.admitted_at or arrived) - arrived)
        self._prompt.inc(generation.prompt_length)
        self._cached.inc(generation.cached)
        self._hits.inc(generation.cached > 0)
        return now
