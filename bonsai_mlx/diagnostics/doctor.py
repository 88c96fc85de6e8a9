"""What this machine is, whether every kernel gives the reference's bits on it, and how fast."""

import os
import platform
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from importlib import metadata

from bonsai_mlx import registry
from bonsai_mlx.backends.gpu.backend import GpuBackend
from bonsai_mlx.backends.gpu.pooled_backend import PooledBackend
from bonsai_mlx.backends.gpu.tuning import timing
from bonsai_mlx.backends.gpu.tuning.cache import clear_tuning_cache
from bonsai_mlx.backends.gpu.tuning.calibration import writes_in_place
from bonsai_mlx.backends.selfcheck import Check
from bonsai_mlx.base import machine
from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.base.files import format_size
from bonsai_mlx.diagnostics.benchmark import Benchmark, bandwidth, bytes_per_token
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import start_engine
from bonsai_mlx.formats.matrix import QuantType
from bonsai_mlx.models.loading.synthetic import random_checkpoint
from bonsai_mlx.models.published_shapes import SHAPES

TIMED_SHAPE = "1.7b"
_PREFILL, _DECODE, _ROUNDS = 256, 32, 3


def facts() -> dict[str, str]:
    """Describe the machine, the versions and each backend."""
    found = {
        "bonsai-mlx": metadata.version("bonsai-mlx"),
        "system": platform.platform(),
        "python": f"{platform.python_version()} for {platform.machine()}",
        "processor": f"{machine.processor()}, {machine.performance_cores()} performance cores",
        "memory": format_size(machine.memory()),
        "numpy": metadata.version("numpy"),
    }
    backends = {name: entry for name, entry in registry.BACKENDS.items() if name != "reference"}
    return found | {name: entry.why_not() or entry.describe() for name, entry in backends.items()}


def checks() -> Iterator[Check]:
    """Check each usable backend against the reference, and time any real GPU."""
    if machine.under_rosetta():
        yield Check("native Python", False, registry.ROSETTA)
    if problem := registry.BACKENDS["cpu"].why_not():
        yield Check("cpu", False, problem)
    usable = {name: entry for name, entry in registry.BACKENDS.items() if not entry.why_not()}
    for name, entry in usable.items():
        yield from _attempt(name, entry.checks())
        if isinstance(entry, registry.GpuEntry) and entry.validation:
            yield _shader_validation(entry)
    gpus = [gpu for gpu in registry.expected_gpus() if gpu.name in usable]
    if timed := [gpu.name for gpu in gpus if not (gpu.device.virtual or gpu.known_to_be_slow())]:
        rivals = ["mlx", "cpu"] if "metal" in timed else ["cpu"]
        timed += [name for name in rivals if name in usable]
        for qtype in (QuantType.BINARY, QuantType.TERNARY):
            yield from _attempt("timings", _side_by_side(timed, qtype))


def _attempt(name: str, stage: Iterator[Check]) -> Iterator[Check]:
    """Yield a stage's checks, and turn an error that ends the stage into a failed check."""
    try:
        yield from stage
    except BonsaiError as error:
        yield Check(name, False, str(error))


def _shader_validation(gpu: registry.GpuEntry) -> Check:
    """Run the demo under the GPU vendor's validation, which only a new process can turn on."""
    arguments = ["verify", "-m", "demo", "--backend", f"{gpu.name},reference"]
    command = [sys.executable, "-m", "bonsai_mlx", *arguments]
    ok: bool | None = True
    complaint = ""
    try:
        subprocess.run(
            command, env=os.environ | gpu.validation, capture_output=True, check=True, timeout=300
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        said = (error.stderr or b"").decode(errors="replace")
        complaint = " ".join(said.split())[-500:] or str(error)
        ok = None if gpu.device.virtual else False  # A virtual GPU raises false alarms.
    clear_tuning_cache(gpu.name)  # Validation slows the kernels, so that run's tuning is wrong.
    return Check("shader validation", ok, complaint)


def _side_by_side(names: list[str], qtype: QuantType) -> Iterator[Check]:
    """Time the backends on one model with random weights, in turns to even out noise."""
    model = random_checkpoint(TIMED_SHAPE, SHAPES[TIMED_SHAPE], qtype)
    benches = {}
    for name in names:
        try:
            engine = start_engine(model, LoadSettings(backend=name, context=1024, draft="off"))
            yield from _gpu_state(engine, qtype)
            yield from _with_a_full_pool(engine, qtype)
            benches[name] = Benchmark(engine, repeats=1)
        except BonsaiError as error:
            yield Check(f"{name}, {qtype.label} {TIMED_SHAPE.upper()}", False, str(error))

    prefills, decodes = defaultdict(list), defaultdict(list)
    for _ in range(_ROUNDS):
        for name, bench in benches.items():
            prefills[name].append(bench.prefill(_PREFILL).median)
            decodes[name].append(bench.decode(_DECODE).median)
    for name in benches:
        prefill, decode = statistics.median(prefills[name]), statistics.median(decodes[name])
        size = bytes_per_token(model)
        limit = bandwidth(name, machine.performance_cores(), size)
        detail = (
            f"prefill {prefill:,.0f} and decode {decode:,.1f} tokens/s; "
            f"{decode * size / limit:.0%} of {limit / 1e9:,.0f} GB/s"
        )
        yield Check(f"{name}, {qtype.label} {TIMED_SHAPE.upper()}", None, detail)


def _with_a_full_pool(engine: Engine, qtype: QuantType) -> Iterator[Check]:
    """Time how a full KV pool slows decode: by its size alone, and with a long conversation."""
    if isinstance(backend := engine.network.backend, PooledBackend):
        workloads = timing.DECODE, timing.DECODE._replace(full_pool=True), timing.SERVING
        timed = partial(timing.seconds, backend, engine.network.model.forward)
        rounds = [list(map(timed, workloads)) for _ in range(_ROUNDS)]
        empty, full, deep = (1e3 * statistics.median(each) for each in zip(*rounds, strict=True))
        detail = (
            f"a step takes {empty:.2f} ms; {full:.2f} with {timing.full_pool_tokens(backend):,} "
            f"tokens in the pool; {deep:.2f} if {timing.SERVING.depth:,} of them are its own"
        )
        yield Check(f"{engine.network.backend.name} full pool, {qtype.label}", None, detail)


def _gpu_state(engine: Engine, qtype: QuantType) -> Iterator[Check]:
    """Report the kernels that the tuner chose, and check that a step does not copy the cache."""
    network = engine.network
    if isinstance(backend := network.backend, GpuBackend):
        yield Check(f"{backend.name} chose, {qtype.label}", None, str(backend.variant))
        yield Check("cache written in place", writes_in_place(backend, network.model.forward, 10))
