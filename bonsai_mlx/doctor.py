"""What this machine is, and whether every kernel gives the reference's bits on it."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata

from bonsai_mlx import machine, selection
from bonsai_mlx.backends.selfcheck import first_difference
from bonsai_mlx.backends.step import Span, page_bytes
from bonsai_mlx.benchmark import Benchmark
from bonsai_mlx.errors import BonsaiError
from bonsai_mlx.files import format_size
from bonsai_mlx.formats.catalog import SHAPES
from bonsai_mlx.formats.matrix import Kind
from bonsai_mlx.formats.synthetic import random_checkpoint
from bonsai_mlx.loading import start_engine

_LOW_BIT = (Kind.BINARY, Kind.TERNARY)


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool | None  # None for a measurement, or a failure that the engine works around.
    detail: str = ""


def facts() -> dict[str, str]:
    no_metal = selection.why_no_metal()
    found = {
        "bonsai-mlx": metadata.version("bonsai-mlx"),
        "system": platform.platform(),
        "python": f"{platform.python_version()} for {platform.machine()}",
        "processor": f"{machine.processor()}, {machine.performance_cores()} performance cores",
        "memory": format_size(machine.memory()),
        "numpy": metadata.version("numpy"),
        "mlx": selection.why_no_mlx() or metadata.version("mlx"),
        "cpu": selection.why_no_cpu() or ", ".join(selection.cpu_tiers()),
        "metal": no_metal or "available",
    }
    if not no_metal:
        import mlx.core as mx

        from bonsai_mlx.metal import gpu, source

        found["metal"] = f"{gpu.current.name()}, kernels {source.version()}, {mx.device_info()}"
    return found


def checks() -> Iterator[Check]:
    if machine.under_rosetta():
        yield Check("native Python", False, selection.ROSETTA)
    if problem := selection.why_no_cpu():
        yield Check("cpu", False, problem)
    for tier in selection.cpu_tiers():
        from bonsai_mlx.backends.cpu.backend import CpuBackend

        make = partial(CpuBackend, tier=tier, threads=machine.performance_cores())
        faults = (f"{k.label}: {fault}" for k in Kind if (fault := first_difference(make, k)))
        fault = next(faults, None)
        yield Check(f"cpu:{tier}", not fault, fault or "every kind of weight")
    if not selection.why_no_metal():
        for stage in (_probes, _kernels, _validated, _memory, _timings):
            yield from _attempt(stage)


def _attempt(stage: Callable[[], Iterator[Check]]) -> Iterator[Check]:
    try:
        yield from stage()
    except BonsaiError as error:
        yield Check(f"metal {stage.__name__.strip('_')}", False, str(error))


def _probes() -> Iterator[Check]:
    from bonsai_mlx.metal import gpu, probes

    for name, ok in probes.run_probes(gpu.current).items():
        yield Check(
            name, ok or (None if name in probes.ADVISORY else False), "" if ok else "differs"
        )


def _kernels() -> Iterator[Check]:
    from bonsai_mlx.metal import first_use, gpu, tuning

    for kind in _LOW_BIT:
        chosen = first_use.examine(gpu.current, kind)
        yield Check(f"metal, {kind.label}", True, f"chose {chosen}")
        for kernel, choices in tuning.CHOICES.items():
            variants = [tuning.varied(chosen, choice) for choice in choices]
            faults = (f"{v}: {f}" for v in variants if (f := first_use.check(gpu.current, kind, v)))
            fault = next(faults, None)
            ok = not fault or (None if kernel == "gemm" else False)
            yield Check(f"{kernel}, {kind.label}", ok, fault or f"{len(variants)} variants")


def _validated() -> Iterator[Check]:
    """Metal reads these variables only as a process starts."""
    from bonsai_mlx.metal import gpu

    if gpu.current.lazy:
        arguments = ["verify", "-m", "demo", "--backend", "metal", "--backend", "reference"]
        done = subprocess.run(
            [sys.executable, "-m", "bonsai_mlx", *arguments],
            env=os.environ | {"MTL_DEBUG_LAYER": "1", "MTL_SHADER_VALIDATION": "1"},
            capture_output=True,
            text=True,
            check=False,
        )
        yield Check(
            "shader validation", not done.returncode, done.stderr[-500:] * bool(done.returncode)
        )


def _memory() -> Iterator[Check]:
    import mlx.core as mx

    from bonsai_mlx.metal import gpu

    if not gpu.current.lazy:
        return
    config, pages = replace(SHAPES["1.7b"], layers=1, feed_forward=128, vocabulary=128), 256
    network = selection.load_network(random_checkpoint("probe", config, Kind.BINARY), "metal", 1)
    steps = [[Span(n, n + 1, 1, (pages - 1,))] for n in range(34)]
    network.run(steps[0], [0])
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    for n in range(1, 33):
        network.run(steps[n], [0], steps[n + 1])
    rise, pool = max(0, mx.get_peak_memory() - before), pages * page_bytes(config)
    detail = f"peak rose by {format_size(rise)} beside a cache of {format_size(pool)}"
    yield Check("cache written in place", rise < pool // 2, detail)
    yield Check("next step built ahead", network.backend.asynchronous or None)


def _timings() -> Iterator[Check]:
    from bonsai_mlx.metal import first_use, gpu, tuning

    for kind in _LOW_BIT if gpu.current.lazy else ():
        stopwatch = tuning.Stopwatch(gpu.current, kind)
        variant = first_use.trusted_variant(gpu.current, kind)
        kernels = ("embed", "norm", "gemv", "attend_pages", "gemm", "attend_prefill")
        times = (f"{kernel} {1e6 * stopwatch.seconds(kernel, variant):,.0f}" for kernel in kernels)
        yield Check(f"microseconds, {kind.label}", None, ", ".join(times))

        model = random_checkpoint("1.7b", SHAPES["1.7b"], kind)
        bench = Benchmark(start_engine(model, backend="metal", context=1024, draft="off"))
        speeds = f"prefill {bench.prefill(512)}, decode {bench.decode(64)}"
        yield Check(f"tokens/s, {kind.label} 1.7B", None, speeds)
