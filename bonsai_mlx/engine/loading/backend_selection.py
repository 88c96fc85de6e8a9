"""The choice of a model's backend."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, TypeVar

from bonsai_mlx import registry
from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import Span
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BackendError, DeviceMemoryError
from bonsai_mlx.models.architecture import Role
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.loading.loader import Identity
from bonsai_mlx.models.network import Network
from bonsai_mlx.registry import GpuEntry, Resources

log = logging.getLogger(__name__)

_MLX_HINT = " To stay on the GPU, though not with the CPU's bits, use --backend mlx."
_RACE_PROMPT, _RACE_REPLY = 128, 32  # The tokens of the request that `vulkan` and `cpu` both run.

Started = TypeVar("Started")


def same_bits_backends(checkpoint: Checkpoint) -> list[str]:
    """Return the fast backends here that promise the reference's logits for this model."""
    gpus = [gpu for gpu in registry.expected_gpus() if not gpu.known_to_be_slow()]
    names = [gpu.name for gpu in gpus if _can_run(gpu, checkpoint)]
    return names + [f"cpu:{tier}" for tier in registry.cpu_tiers()]


def backend_names() -> list[str]:
    return ["auto", *registry.entries()]


def check_backend(name: object) -> None:
    if name in backend_names():
        return
    unbuilt = str(name).startswith("cpu:") and registry.BACKENDS["cpu"].why_not()
    raise BackendError(
        unbuilt or f"There is no backend {name!r:.40} here. Use {', '.join(backend_names())}.",
        options=["backend"],
    )


def first_that_works(
    checkpoint: Checkpoint, backend: str, resources: Resources, start: Callable[[str], Started]
) -> Started:
    """Start on the named backend, or for "auto" on the best one that raises no BackendError."""
    check_backend(backend)
    if machine.under_rosetta():
        log.warning(registry.ROSETTA)
    names = _backends_to_try(checkpoint, resources) if backend == "auto" else [backend]
    # Asked late and once, so that nothing is timed unless the backends before it fail.
    passed_over = cache(lambda name: name == "vulkan" and _cpu_is_better(checkpoint, resources))
    for tried, name in enumerate(names[:-1], 1):
        if passed_over(name):
            continue
        try:
            return start(name)
        except BackendError as reason:
            usable = (other for other in names[tried:] if not registry.BACKENDS[other].why_not())
            rest = [other for other in usable if not passed_over(other)]
            hint = _MLX_HINT if "mlx" in rest[1:] and _mlx_may_help(name, reason, resources) else ""
            log.warning("Using %s instead of %s. %s%s", rest[0], name, str(reason), hint)
    return start(names[-1])


def load_network(
    checkpoint: Checkpoint, name: str, resources: Resources, identity: Identity | None = None
) -> Network:
    """Load the weights onto a backend, and calibrate and warm up that backend."""
    entry = registry.usable(name)
    network = Network(checkpoint, entry.create(checkpoint.config.state, resources), identity)
    entry.calibrate(network.backend, network.model, resources)
    if isinstance(entry, GpuEntry) and not entry.device.virtual:
        network.warm_up(resources.precisions[0])
    return network


def _mlx_may_help(failed: str, reason: BackendError, resources: Resources) -> bool:
    """Whether the trouble lies in our kernels, on a Mac's GPU that `mlx` could use."""
    has_gpu = failed == "metal" and not registry.BACKENDS[failed].why_not()
    fits = not isinstance(reason, DeviceMemoryError)
    return has_gpu and fits and resources.only_f16


def _can_run(gpu: GpuEntry, checkpoint: Checkpoint) -> bool:
    """Whether this GPU is usable, and our kernels support the model's shape."""
    from bonsai_mlx.backends.gpu.backend import why_not_for

    widths = (s.shape[1] for s in checkpoint.config.tensors() if s.role is not Role.VECTOR)
    return not (gpu.why_not() or why_not_for(checkpoint.config.state, widths))


def _backends_to_try(checkpoint: Checkpoint, resources: Resources) -> list[str]:
    """Return the backends to try, best first.

    On a Mac, a model that is not 1-bit or ternary goes to `mlx`, unless our kernels are faster.
    """
    gpus = {gpu.name: gpu for gpu in registry.expected_gpus()}
    names = [*gpus, "cpu", "mlx", "reference"]
    metal = gpus.get("metal")
    mlx_can = not checkpoint.qtype.low_bit and resources.only_f16
    if not metal or not mlx_can or metal.why_not():
        return names
    rest = ["mlx", "cpu", "reference"]
    return ["metal", *rest] if _beats_mlx(metal, checkpoint, resources) else rest


def _beats_mlx(metal: GpuEntry, checkpoint: Checkpoint, resources: Resources) -> bool:
    """Time both backends on the first few layers, and cache the verdict.

    `metal` wins if it is clearly faster in decode, and is no slower with a full KV pool or in
    prefill.
    """
    from bonsai_mlx.backends.gpu.tuning import timing
    from bonsai_mlx.backends.gpu.tuning.cache import TuningCache
    from bonsai_mlx.backends.gpu.tuning.choices import MARGIN

    if metal.device.virtual or not _can_run(metal, checkpoint):
        return False
    config, qtypes = checkpoint.config, [tensor.qtype for tensor in checkpoint.tensors.values()]
    tuning_cache = TuningCache("metal", metal.device, "against mlx", config, qtypes)
    if isinstance(verdict := tuning_cache.load(), bool):
        return verdict

    log.info("Timing metal against mlx for this model, once.")
    short = _shortened(checkpoint)
    layers = short.config.layers
    timers, workloads = [], (timing.DECODE, timing.SERVING, timing.PREFILL)
    for name in ("metal", "mlx"):
        try:
            net: Any = load_network(short, name, resources)
            timers.append(partial(timing.seconds, net.backend, net.model.first_layers(layers)))
            for workload in workloads:  # A trial run, so that we know which backend failed.
                timers[-1](workload)
        except BackendError as reason:
            log.warning("Not using %s. %s", name, str(reason))
            return name == "mlx"
    decode, serving, prefill = (
        timing.speedup(*(partial(timer, workload) for timer in timers)) for workload in workloads
    )
    verdict = decode >= MARGIN and min(serving, prefill) >= 1
    tuning_cache.save(verdict)
    return verdict


def _cpu_is_better(checkpoint: Checkpoint, resources: Resources) -> bool:
    """Whether `auto` should pass over Vulkan, whose GPU may be a weak one or only a program.

    Both backends run a request on the first few layers, and the verdict is cached.
    """
    from bonsai_mlx.backends.gpu.tuning import timing
    from bonsai_mlx.backends.gpu.tuning.cache import TuningCache
    from bonsai_mlx.backends.gpu.tuning.choices import MARGIN

    vulkan = registry.BACKENDS["vulkan"]
    assert isinstance(vulkan, GpuEntry)
    if vulkan.known_to_be_slow():
        return True
    if not _can_run(vulkan, checkpoint) or registry.BACKENDS["cpu"].why_not():
        return False  # There is no race, and a failed start will say what is wrong.
    qtypes = [tensor.qtype for tensor in checkpoint.tensors.values()]
    subject = "against cpu", checkpoint.config, qtypes, resources.threads, resources.precisions
    tuning_cache = TuningCache("vulkan", vulkan.device, *subject)
    if isinstance(verdict := tuning_cache.load(), bool):
        return verdict

    log.info("Timing vulkan against cpu for this model, once.")
    short, precision = _shortened(checkpoint), resources.precisions[0]
    try:
        networks = [load_network(short, name, resources) for name in ("vulkan", "cpu")]
        speedup = timing.speedup(*(partial(_request_seconds, net, precision) for net in networks))
    except BackendError as reason:
        log.warning("Not using vulkan. %s", str(reason))
        return True
    log.info("%s is %.2f times as fast as the CPU.", vulkan.device.name, speedup)
    verdict = speedup < MARGIN
    tuning_cache.save(verdict)
    return verdict


def _request_seconds(network: Network, precision: Precision) -> float:
    """The time to read a short prompt and then decode a short reply."""
    stops = range(_RACE_PROMPT, _RACE_PROMPT + _RACE_REPLY + 1)
    began = time.perf_counter()
    for start, stop in pairwise([0, *stops]):
        span = Span(start, stop, 1, tuple(range(pages_for(stop))), precision)
        network.run([span], [0] * (stop - start))
    return time.perf_counter() - began


def _shortened(checkpoint: Checkpoint) -> Checkpoint:
    """Return the model with just enough of its first layers to time."""
    from bonsai_mlx.backends.gpu.tuning import timing

    config = checkpoint.config
    layers = min(config.layers, 1 + timing.MIN_BYTES // checkpoint.layer_size())
    while not (shape := replace(config, layers=layers, draft_layer=False)).state.kv_layers:
        layers += 1  # A hybrid's first layers have no attention.
    return replace(checkpoint, config=shape)
