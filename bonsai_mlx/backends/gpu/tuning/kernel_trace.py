"""Walks a forward pass without running it, to learn which kernels it will need."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bonsai_mlx.backends.gpu.geometry import Ending, Way
from bonsai_mlx.backends.gpu.weights import GpuWeights
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec, DeltaWeights, Forward
from bonsai_mlx.formats.matrix import QuantType


class TracedEmbedding(NamedTuple):
    qtype: QuantType
    columns: int


class TracedNorm(NamedTuple):
    columns: int
    epsilon: float
    feeds: QuantType  # The weights that multiply the result decide its form.


class TracedAttention(NamedTuple):
    spec: AttentionSpec  # Of cache 0, since the kernels are the same for all.
    norms: bool
    feeds: QuantType


class TracedProduct(NamedTuple):
    qtype: QuantType
    columns: int
    ending: Ending
    feeds: QuantType | None = None


class TracedHadamard(NamedTuple):
    columns: int
    block: int
    way: Way
    epsilon: float = 0.0
    feeds: QuantType = QuantType.F32


class TracedDeltaNet(NamedTuple):
    spec: DeltaSpec  # Of part 0.
    feeds: QuantType


Use = (
    TracedEmbedding | TracedNorm | TracedAttention | TracedProduct | TracedHadamard | TracedDeltaNet
)
_Input = Callable[[QuantType], Use]


class KernelTrace:
    """Ops in which an Array is only its width."""

    def __init__(self, forward: Forward[Any, Any, GpuWeights]) -> None:
        self.uses: dict[Use, None] = {}  # In the order of their first appearance.
        self.bytes_read = 0
        self.caches = 0  # The KV pools that the pass uses.
        forward(self)

    def embed(self, table: GpuWeights) -> int:
        self.uses[TracedEmbedding(table.qtype, table.columns)] = None
        if table.basis:
            self.uses[TracedHadamard(table.columns, table.basis.block, Way.BACK)] = None
        return table.columns

    def given(self, width: int) -> int:
        return width

    def rms_norm(self, x: int, gain: Any, epsilon: float) -> _Input:
        return lambda qtype: TracedNorm(x, epsilon, qtype)

    def linear(self, x: _Input, weight: GpuWeights, *, add: int | None = None) -> int:
        self._read(x, weight)
        ending = Ending.PLAIN if add is None else Ending.RESIDUAL
        self.uses[TracedProduct(weight.qtype, weight.columns, ending)] = None
        return weight.rows

    def attend(self, qkv: int, spec: AttentionSpec, gains: tuple[Any, Any] | None) -> _Input:
        self.caches = max(self.caches, spec.cache + 1)
        return lambda qtype: TracedAttention(spec._replace(cache=0), gains is not None, qtype)

    def delta_net(
        self, qkvz: int, gates: int, spec: DeltaSpec, weights: DeltaWeights[Any]
    ) -> _Input:
        return lambda qtype: TracedDeltaNet(spec._replace(part=0), qtype)

    def swiglu(self, x: _Input, gate_up: GpuWeights) -> _Input:
        self._read(x, gate_up)
        return lambda qtype: TracedProduct(gate_up.qtype, gate_up.columns, Ending.SWIGLU, qtype)

    def select_outputs(self, x: int) -> int:
        return x

    def _read(self, x: _Input, weight: GpuWeights) -> None:
        qtype, columns, basis = weight.qtype, weight.columns, weight.basis
        producer = x(
            QuantType.F32 if basis else qtype
        )  # A rotation takes floats, as dense weights do.
        if basis and isinstance(producer, TracedNorm):
            self.uses[TracedHadamard(columns, basis.block, Way.NORMED, producer.epsilon, qtype)] = (
                None
            )
        else:
            self.uses[producer] = None
            if basis:
                self.uses[TracedHadamard(columns, basis.block, Way.INTO, feeds=qtype)] = None
        self.bytes_read += qtype.size(weight.rows * columns)
