"""The one seam between the kernels and the hardware. The tests put an emulator behind it."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from bonsai_mlx.metal import source

Shape = tuple[int, ...]


class Gpu:
    lazy = True  # Whether a launch only adds to MLX's graph.

    def __init__(self) -> None:
        self._kernels: dict[str, Callable[..., list[mx.array]]] = {}

    def available(self) -> bool:
        return mx.metal.is_available()

    def name(self) -> str:
        return str(mx.device_info().get("device_name", "an unknown GPU"))

    def create(self, **definition: Any) -> Any:
        return mx.fast.metal_kernel(**definition)

    def launch(
        self,
        name: str,
        inputs: Sequence[mx.array],
        outputs: Sequence[tuple[Shape, mx.Dtype]],
        grid: Shape,
        threads: int | None = None,
        /,
        **constants: int | bool | mx.Dtype,
    ) -> list[mx.array]:
        """`grid` counts threads. Its width is whole SIMD groups, and whole threadgroups too."""
        text = source.read(name)
        if name not in self._kernels:
            self._kernels[name] = self.create(
                name=f"bonsai_{name}",
                input_names=text.inputs,
                output_names=text.outputs,
                header=text.header,
                source=text.body,
            )
        return self._kernels[name](
            inputs=inputs,
            template=[(constant, constants[constant]) for constant in text.constants],
            grid=(*grid, 1, 1)[:3],
            threadgroup=(threads or min(grid[0] & -grid[0], 128), 1, 1),
            output_shapes=[shape for shape, _ in outputs],
            output_dtypes=[dtype for _, dtype in outputs],
        )


current = Gpu()
