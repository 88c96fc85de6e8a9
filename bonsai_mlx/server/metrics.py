"""Prometheus metrics."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from bonsai_mlx.engine.core import EngineCore
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.generation import Generation

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_COUNTERS = {
    "model_loads": "Times that the model was loaded",
    "prompt_tokens": "Tokens in prompts",
    "cached_tokens": "Prompt tokens found in the prefix cache",
    "cache_hits": "Prompts that reused a prefix",
    "generated_tokens": "Tokens generated",
}
_TIMERS = {
    "queue_wait_seconds": "From arrival to admission",
    "time_to_first_token_seconds": "From arrival to the first token",
    "time_between_tokens_seconds": "From one token to the next",
}
_ENGINE_GAUGES: dict[str, tuple[str, Callable[[EngineCore], float]]] = {
    "active_requests": ("Replies running or queued", lambda core: len(core.requests)),
    "queued_requests": ("Replies without pages", lambda c: sum(not r.pages for r in c.requests)),
    "kv_used_bytes": ("KV pages that requests hold", lambda core: core.pool.held_bytes),
    "kv_cached_bytes": ("KV pages kept for reuse", lambda core: core.pool.cache.size),
    "kv_capacity_bytes": ("The most that KV pages may take", lambda core: core.pool.capacity),
}


class Metrics:
    """The counters, histograms and gauges that /metrics reports.

    With `by_model`, all that concern a model have the label `model`.
    """

    def __init__(self, by_model: bool) -> None:
        self.registry, self._by_model = CollectorRegistry(), by_model
        ProcessCollector(registry=self.registry)
        labels = ["model"] if by_model else []
        ours: dict[str, Any] = {"namespace": "bonsai", "registry": self.registry}
        self._requests = Counter("requests", "HTTP requests", ["route", "status", *labels], **ours)
        gauges = {name: text for name, (text, _) in _ENGINE_GAUGES.items()}
        gauges["model_loaded"] = "1 while the model is loaded"
        timer = partial(Histogram, buckets=_SECONDS)
        self._of_models = {
            name: kind(name, text, labels, **ours)
            for kind, texts in ((Counter, _COUNTERS), (timer, _TIMERS), (Gauge, gauges))
            for name, text in texts.items()
        }

    def of_model(self, model: str) -> "ModelMetrics":
        if not self._by_model:
            return ModelMetrics(self._of_models)
        return ModelMetrics({name: each.labels(model) for name, each in self._of_models.items()})

    def watch_memory(self, budget: int, reserved: Callable[[], int]) -> None:
        gauge = partial(Gauge, namespace="bonsai", registry=self.registry)
        gauge("memory_budget_bytes", "The most that all models may take").set(budget)
        gauge("memory_reserved_bytes", "The shares of loaded models").set_function(reserved)

    def count_request(self, route: str, status: object, model: object) -> None:
        self._requests.labels(route, status, *([model] if self._by_model else [])).inc()


class ModelMetrics:
    """One model's series. They outlast the model's stay in memory."""

    def __init__(self, series: Mapping[str, Any]) -> None:
        self._series = series
        self._prompt, self._generated = series["prompt_tokens"], series["generated_tokens"]
        self._cached, self._hits = series["cached_tokens"], series["cache_hits"]
        self._wait = series["queue_wait_seconds"]
        self._first = series["time_to_first_token_seconds"]
        self._between = series["time_between_tokens_seconds"]

    def count_load(self) -> None:
        self._series["model_loads"].inc()
        self._series["model_loaded"].set(1)

    def watch(self, engine: Engine) -> None:
        """Have the gauges read an engine's state, until the unload."""
        for name, (_, read) in _ENGINE_GAUGES.items():
            self._series[name].set_function(partial(read, engine.core))

    def count_unload(self) -> None:
        self._series["model_loaded"].set(0)
        for name in _ENGINE_GAUGES:
            self._series[name].set_function(lambda: 0)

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
