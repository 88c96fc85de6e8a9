"""Walks a forward pass without running it, to learn which kernels it will need.

An encoder is not walked. `GpuEncoderOps` names each of its operations when it comes to it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from bonsai_mlx.backends.encoder import Activation
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.geometry import Epilogue, HadamardMode, is_flat
from bonsai_mlx.backends.gpu.weights import GpuWeights
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec, DeltaWeights, Forward
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.formats.matrix import QuantType


class TracedEmbedding(NamedTuple):
    qtype: QuantType
    columns: int


class TracedNorm(NamedTuple):
    columns: int
    epsilon: float
    feeds: QuantType  # Of the weights that multiply the result, which decide its format.


class TracedAttention(NamedTuple):
    spec: AttentionSpec  # With `cache` 0, since all layers use the same kernels.
    norms: bool
    feeds: QuantType


class TracedProduct(NamedTuple):
    qtype: QuantType
    columns: int
    epilogue: Epilogue
    feeds: QuantType = QuantType.F32  # Only SwiGLU feeds another product.
    flat: bool = False  # See `is_flat`.


class TracedHadamard(NamedTuple):
    columns: int
    block: int
    mode: HadamardMode
    epsilon: float = 0.0
    feeds: QuantType = QuantType.F32


class TracedDeltaNet(NamedTuple):
    spec: DeltaSpec  # With `part` 0.
    feeds: QuantType


class TracedLayerNorm(NamedTuple):
    columns: int
    epsilon: float
    fmt: ActivationFormat


class TracedLinear(NamedTuple):
    qtype: QuantType
    columns: int
    rows: int  # In a whole piece, which decide the tiling.


class TracedActivation(NamedTuple):
    biased: bool
    activation: Activation | None
    adds: bool
    fmt: ActivationFormat


class TracedFullAttention(NamedTuple):
    heads: int
    size: int


_DecoderOp = (
    TracedEmbedding | TracedNorm | TracedAttention | TracedProduct | TracedHadamard | TracedDeltaNet
)
TracedOp = _DecoderOp | TracedLayerNorm | TracedLinear | TracedActivation | TracedFullAttention
_Input = Callable[[QuantType], TracedOp]  # As with LazyInput, the product completes it.


class KernelTrace:
    """Ops that only list the operations of a pass. An Array here is just its width."""

    precision = Precision.F16  # Every precision has the same operations.

    def __init__(self, forward: Forward[Any, Any, GpuWeights]) -> None:
        self.ops: list[TracedOp] = []  # Each only once, in the order of first appearance.
        self.bytes_read = 0
        self.kv_layers = 0  # The KV pools that the pass uses.
        forward(self)
        self.ops = list(dict.fromkeys(self.ops))

    def embed(self, table: GpuWeights) -> int:
        self.ops.append(TracedEmbedding(table.qtype, table.columns))
        if table.rotation:
            self.ops.append(
                TracedHadamard(table.columns, table.rotation.block, HadamardMode.INVERSE)
            )
        return table.columns

    def given(self, width: int) -> int:
        return width

    def rms_norm(self, x: int, gain: Any, epsilon: float) -> _Input:
        return lambda qtype: TracedNorm(x, epsilon, qtype)

    def linear(self, x: _Input, weight: GpuWeights, *, add: int | None = None) -> int:
        self._read(x, weight)
        epilogue = Epilogue.PLAIN if add is None else Epilogue.RESIDUAL
        self.ops.append(_product(weight, epilogue))
        return weight.rows

    def attend(self, qkv: int, spec: AttentionSpec, gains: tuple[Any, Any] | None) -> _Input:
        self.kv_layers = max(self.kv_layers, spec.cache + 1)
        return lambda qtype: TracedAttention(spec._replace(cache=0), gains is not None, qtype)

    def delta_net(
        self, qkvz: int, gates: int, spec: DeltaSpec, weights: DeltaWeights[Any]
    ) -> _Input:
        return lambda qtype: TracedDeltaNet(spec._replace(part=0), qtype)

    def swiglu(self, x: _Input, gate_up: GpuWeights) -> _Input:
        self._read(x, gate_up)
        return lambda qtype: _product(gate_up, Epilogue.SWIGLU, qtype)

    def select_outputs(self, x: int) -> int:
        return x

    def _read(self, x: _Input, weight: GpuWeights) -> None:
        """Note the operations that make a product's input, and count the weights' bytes."""
        qtype, columns, rotation = weight.qtype, weight.columns, weight.rotation
        producer = x(QuantType.F32 if rotation else qtype)  # A rotation takes floats, as F32 does.
        if not rotation:
            self.ops.append(producer)
        elif isinstance(producer, TracedNorm):  # The rotation's kernel does the norm too.
            mode, epsilon = HadamardMode.NORMED, producer.epsilon
            self.ops.append(TracedHadamard(columns, rotation.block, mode, epsilon, qtype))
        else:
            rotate = TracedHadamard(columns, rotation.block, HadamardMode.FORWARD, feeds=qtype)
            self.ops += [producer, rotate]
        self.bytes_read += qtype.size(weight.rows * columns)


def _product(w: GpuWeights, epilogue: Epilogue, feeds: QuantType = QuantType.F32) -> TracedProduct:
    return TracedProduct(w.qtype, w.columns, epilogue, feeds, is_flat(w.qtype, w.rows))
