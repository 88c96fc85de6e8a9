"""The EncoderOps on a GPU, as kernel launches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bonsai_mlx.backends.encoder import Activation
from bonsai_mlx.backends.gpu import geometry
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.device import Buffer, Device
from bonsai_mlx.backends.gpu.device_rows import DeviceRows
from bonsai_mlx.backends.gpu.geometry import Epilogue
from bonsai_mlx.backends.gpu.ops import LazyInput, join, multiply
from bonsai_mlx.backends.gpu.tuning.kernel_trace import (
    TracedActivation,
    TracedFullAttention,
    TracedLayerNorm,
    TracedLinear,
    TracedOp,
)
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.gpu.weights import GpuWeights, upload
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.matrix import Matrix

# Floats [rows, width]. What a norm or an activation gives is launched only by its reader.
GpuRows = Buffer | LazyInput


class GpuLinear(NamedTuple):
    weights: GpuWeights
    bias: Buffer


class GpuEncoderOps(DeviceRows):
    """Launches the kernels for encoders.

    `Heads` are the queries and the `Keys` of a piece, as attend_full.metal lays them out.
    """

    def __init__(self, device: Device, checked: Callable[[TracedOp], Variant]) -> None:
        """`checked` is called before each launch. It returns a variant that is right for it."""
        super().__init__(device, device.step_limits)
        self._device, self._checked = device, checked

    def weight(self, matrix: Matrix, bias: Floats) -> GpuLinear:
        with self._session():
            return GpuLinear(upload(self._device, matrix), self._device.upload(bias))

    def layer_norm(self, x: GpuRows, gain: Buffer, bias: Buffer, epsilon: float) -> LazyInput:
        with self._session():
            floats = self._floats(x)
        rows, columns = floats.shape

        def make(fmt: ActivationFormat) -> Buffer:
            self._checked(TracedLayerNorm(columns, epsilon, fmt))
            call = geometry.layer_norm(columns, epsilon, rows, fmt)
            return self._device.launch(call, [floats, gain, bias])[0]

        return LazyInput(rows, make)

    def linear(
        self,
        x: GpuRows,
        weight: GpuLinear,
        activation: Activation | None = None,
        *,
        add: GpuRows | None = None,
    ) -> GpuRows:
        w, bias = weight
        with self._session():
            # A short piece takes the tiling of a whole one, so that there is less to compile.
            variant = self._checked(TracedLinear(w.qtype, w.columns, self.rows))
            tiling = geometry.tiling(variant, w.qtype, self.rows)
            given = self._formatted(x, tiling.input_format)
            sums = multiply(self._device, tiling, given, w, Epilogue.PLAIN)
            residual = None if add is None else self._floats(add)

            def make(fmt: ActivationFormat) -> Buffer:
                return self.activate(sums, fmt, bias, activation, residual)

            return LazyInput(sums.shape[0], make) if activation else make(ActivationFormat.FLOATS)

    def activate(
        self,
        x: Buffer,
        fmt: ActivationFormat,
        bias: Buffer | None = None,
        activation: Activation | None = None,
        add: Buffer | None = None,
    ) -> Buffer:
        """Launch activation(x + bias) + add, in the given format. The caller holds the session."""
        op = TracedActivation(bias is not None, activation, add is not None, fmt)
        self._checked(op)
        inputs = [x if given is None else given for given in (x, bias, add)]
        return self._device.launch(geometry.activate(*op, *x.shape), inputs)[0]

    def split_heads(self, qkv: GpuRows, heads: int, rope_table: Buffer) -> list[Buffer]:
        rows, size = rope_table.shape
        with self._session():
            self._checked(TracedFullAttention(heads, size))  # This covers `join_keys` too.
            call = geometry.split_heads(heads, size, rows)
            return self._device.launch(call, [self._floats(qkv), rope_table])

    def join_keys(self, pieces: Sequence[list[Buffer]]) -> Buffer:
        with self._session():
            return join(self._device, [keys for _, keys in pieces])

    def attend(self, piece: list[Buffer], keys: Buffer) -> Buffer:
        queries, _ = piece
        rows, heads, size = queries.shape
        with self._session():
            variant = self._checked(TracedFullAttention(heads, size))
            call = geometry.attend_full(variant, heads, size, rows)
            return self._device.launch(call, [queries, keys])[0]

    def _floats(self, x: GpuRows) -> Buffer:
        return self._formatted(x, ActivationFormat.FLOATS)

    def _formatted(self, x: GpuRows, fmt: ActivationFormat) -> Buffer:
        if isinstance(x, LazyInput):
            return x.make(fmt)
        return x if fmt is ActivationFormat.FLOATS else self.activate(x, fmt)
