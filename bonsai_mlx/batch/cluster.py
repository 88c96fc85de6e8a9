"""Runs a job's requests on Ray. A reply is the same anywhere, so a lost chunk is run again."""

import itertools
import logging
import math
import os
import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.batch.answers import Outcome, answer
from bonsai_mlx.batch.requests import BatchRequest
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import load_engine
from bonsai_mlx.engine.option_declarations import DRAFTS
from bonsai_mlx.engine.options import Options

CHUNK = 16  # The most requests that a worker is sent at a time.


class _RayWorker:
    """A Ray actor that loads the model when its first chunk of requests arrives."""

    def __init__(self, loading: LoadSettings, defaults: Options) -> None:
        self._loading, self._defaults = loading, defaults

    @cached_property
    def _engine(self) -> Engine:
        return load_engine(self._loading)

    def answer(self, requests: list[BatchRequest]) -> list[Outcome] | BonsaiError:
        try:
            return list(answer(self._engine, requests, self._defaults))
        except BonsaiError as error:
            return error  # Ray would wrap a raised error in a traceback.


def _connect(address: str) -> Any:
    """Join the cluster at `address`, or start one for "local". Return the `ray` module."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    if address == "local":
        # A cluster runs any code that it is sent, so it stays on loopback and has its own token.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    try:
        import ray
    except ImportError:
        raise BonsaiError(f"--ray needs Ray. {machine.install_hint('ray')}") from None
    if tuple(map(int, ray.__version__.split(".")[:2])) < (2, 52):  # No token authentication.
        raise BonsaiError(
            f"--ray needs Ray 2.52 or later, since anyone on the machine could use a cluster of "
            f"Ray {ray.__version__}. {machine.install_hint('ray')}"
        )
    memory = 100_000_000 if address == "local" else None
    _disable_dashboard(ray.__version__)
    try:
        ray.init(
            address, object_store_memory=memory, logging_level=logging.ERROR, log_to_driver=False
        )
    except ray.exceptions.AuthenticationError:
        raise BonsaiError(
            f"Ray at {address} did not admit this job. Set RAY_AUTH_TOKEN to the cluster's token, "
            "or RAY_AUTH_MODE=disabled if the cluster has none."
        ) from None
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise BonsaiError(f"Cannot reach Ray at {address}: {error}") from None
    return ray


def _disable_dashboard(version: str) -> None:
    """Keep Ray from starting its dashboard process.

    That process queries cloud metadata addresses, even with `include_dashboard=False` and the usage
    statistics off, and no public setting leaves it out. If Ray renames the private method that
    starts it, the job is refused.
    """
    from unittest import mock

    try:
        mock.patch("ray._private.node.Node.start_api_server").start()
    except (ImportError, AttributeError):
        raise BonsaiError(
            f"--ray cannot turn off the dashboard of Ray {version}, which queries cloud metadata "
            f"addresses. {machine.install_hint('ray')}"
        ) from None


def _with_absolute_paths(loading: LoadSettings) -> LoadSettings:
    """Make the model's paths absolute, since a worker starts in a folder of its own."""
    sources = {key: getattr(loading, key) for key in ("model", "draft", "tokenizer", "mmproj")}
    files: dict[str, Any] = {
        key: os.path.abspath(path)
        for key, path in sources.items()
        if path not in (None, "demo", *DRAFTS) and os.path.exists(path)
    }
    cache = loading.prompt_cache and loading.prompt_cache.absolute()
    return replace(loading, prompt_cache=cache, **files)


def _start_worker(ray: Any, node: str, loading: LoadSettings, defaults: Options) -> Any:
    """Start a worker on this node. Ray restarts it on another node if this one is lost."""
    affinity = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=True)
    # Ask for one byte of memory, since Ray puts an actor that asks for nothing on a random node.
    placement = {"num_cpus": 0, "memory": 1, "scheduling_strategy": affinity}
    actor = ray.remote(_RayWorker).options(max_restarts=-1, max_task_retries=5, **placement)
    return actor.remote(loading, defaults)


def answer_on_ray(
    requests: list[BatchRequest],
    address: str,
    workers: int | None,
    loading: LoadSettings,
    defaults: Options,
) -> Iterator[Outcome]:
    """Yield each request's outcome, in order. Every node must be able to open the model."""
    local = address == "local"
    ray = _connect(address)
    try:
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        count = workers or (2 if local else len(nodes))
        if local and not loading.threads:
            loading = replace(loading, threads=max(1, machine.performance_cores() // count))
        loading = _with_absolute_paths(loading)
        actors = [
            _start_worker(ray, nodes[n % len(nodes)], loading, defaults) for n in range(count)
        ]
        size = min(CHUNK, math.ceil(len(requests) / count))
        chunks = zip(itertools.cycle(actors), range(0, len(requests), size))
        tasks = (
            actor.answer.remote([request.portable() for request in requests[start : start + size]])
            for actor, start in chunks
        )
        pending = deque(itertools.islice(tasks, 2 * count))  # A chunk each, and another that waits.
        while pending:
            pending.extend(itertools.islice(tasks, 1))
            result = ray.get(pending.popleft())
            if isinstance(result, BonsaiError):
                raise result
            yield from result
    except ray.exceptions.RayError as error:
        raise BonsaiError(
            f"Ray gave up ({type(error).__name__}). Run the job again to resume."
        ) from None
    finally:
        ray.shutdown()
