"""Metal as a Device: custom kernels in MLX's lazy graph."""

import platform
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from bonsai_mlx.backends.gpu import source
from bonsai_mlx.backends.gpu.device import KernelCall, KernelInstance, Pass
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.lazy import STEP_LIMITS, MlxMemory

Kernel = Callable[..., list[mx.array]]


def has_tensor_unit(architecture: str, darwin: str) -> bool:
    """Whether a GPU, such as "applegpu_g17s", has a tensor unit that this system can program.

    The rule is MLX's own: generation 17, which is the M5, or 18 for a phone's chip, and macOS 26.2.
    That is Darwin 25.2, which we go by since some builds of Python are told that macOS 26 is 16.0.
    """
    chip = re.fullmatch(r"applegpu_g(\d+)([a-z])", architecture)
    if not chip or [int(part) for part in re.findall(r"\d+", darwin)] < [25, 2]:
        return False
    return int(chip[1]) >= (18 if chip[2] == "p" else 17)


class MetalDevice(MlxMemory):
    """A Mac's GPU. Launches join MLX's lazy graph, and `mx.compile` records steps."""

    step_limits = STEP_LIMITS

    def __init__(self, kernels: Path) -> None:
        self._folders = (kernels,)
        self._kernel = cache(self._define)
        self._bound = lru_cache(maxsize=1024)(self._bind)

    @cached_property
    def name(self) -> str:
        return str(mx.device_info().get("device_name", "an unknown GPU"))

    @cached_property
    def software(self) -> str:
        mlx = mx.__version__  # type: ignore[attr-defined]
        kernels = source.version(*self._folders, Path(__file__).parent)
        return f"{platform.platform()}, Darwin {platform.release()}, MLX {mlx}, kernels {kernels}"

    @cached_property
    def default(self) -> Variant:
        architecture = str(mx.device_info().get("architecture", ""))
        return Variant(tensor=has_tensor_unit(architecture, platform.release()))

    @property
    def virtual(self) -> bool:
        return "Paravirtual" in self.name

    def preload(self, instances: Iterable[KernelInstance]) -> None:
        """Do nothing, since MLX compiles a kernel only at its first launch."""

    def launch(self, call: KernelCall, inputs: Sequence[mx.array]) -> list[mx.array]:
        return self._bound(call)(inputs=inputs)

    def record(self, run: Pass) -> Pass:
        """Return a pass that `mx.compile` traces once on each thread.

        MLX keeps a trace for each thread, under the function's address, and frees only the trace of
        the last caller. A function for each thread leaves no stale trace to be found by mistake.
        """
        own = threading.local()

        def replay(inputs: list[mx.array], state: list[mx.array]) -> Any:
            if not hasattr(own, "compiled"):
                own.compiled = mx.compile(lambda *arguments: run(*arguments))
            return own.compiled(inputs, state)

        return replay

    def create(self, **definition: Any) -> Any:
        """Define a kernel in MLX. The emulator overrides this."""
        return mx.fast.metal_kernel(**definition)

    def _define(self, name: str) -> Any:
        """Define a kernel by its body and its buffers' names. MLX writes the signature itself."""
        text = source.read(self._folders, name)
        names = {"input_names": text.inputs, "output_names": text.outputs}
        return self.create(name=f"bonsai_{name}", header=text.header, source=text.body, **names)

    def _bind(self, call: KernelCall) -> Kernel:
        """Return the function that launches this call on its inputs."""
        name, given, threads = call.instance
        constants = dict(given)
        return partial(
            self._kernel(name),
            template=[(c, constants[c]) for c in source.read(self._folders, name).constants],
            grid=(*call.grid, 1, 1)[:3],
            threadgroup=(threads, 1, 1),
            output_shapes=[shape for shape, _ in call.outputs],
            output_dtypes=[getattr(mx, dtype) for _, dtype in call.outputs],
        )
