"""Walks a forward pass without running it, to learn which kernels it will need."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bonsai_mlx.backends.gpu.geometry import Ending, Way
from bonsai_mlx.backends.gpu.weights import Weights
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec, DeltaWeights, Forward
from bonsai_mlx.formats.matrix import Kind


class Embedding(NamedTuple):
    kind: Kind
    columns: int


class Norm(NamedTuple):
    columns: int
    epsilon: float
    feeds: Kind  # The weights that multiply the result decide its form.


class Attention(NamedTuple):
    spec: AttentionSpec  # Of cache 0, since the kernels are the same for all.
    norms: bool
    feeds: Kind


class Product(NamedTuple):
    kind: Kind
    columns: int
    ending: Ending
    feeds: Kind | None = None


class Rotating(NamedTuple):
    columns: int
    block: int
    way: Way
    epsilon: float = 0.0
    feeds: Kind = Kind.F32


class DeltaNet(NamedTuple):
    spec: DeltaSpec  # Of part 0.
    feeds: Kind


Use = Embedding | Norm | Attention | Product | Rotating | DeltaNet
_Input = Callable[[Kind], Use]


class Survey:
    """Ops in which an Array is only its width."""

    def __init__(self, forward: Forward[Any, Any, Weights]) -> None:
        self.uses: dict[Use, None] = {}  # In the order of their first appearance.
        self.bytes_read = 0
        self.caches = 0  # The KV pools that the pass uses.
        forward(self)

    def embed(self, table: Weights) -> int:
        self.uses[Embedding(table.kind, table.columns)] = None
        if table.basis:
            self.uses[Rotating(table.columns, table.basis.block, Way.BACK)] = None
        return table.columns

    def given(self, width: int) -> int:
        return width

    def rms_norm(self, x: int, gain: Any, epsilon: float) -> _Input:
        return lambda kind: Norm(x, epsilon, kind)

    def linear(self, x: _Input, weight: Weights, *, add: int | None = None) -> int:
        self._read(x, weight)
        ending = Ending.PLAIN if add is None else Ending.RESIDUAL
        self.uses[Product(weight.kind, weight.columns, ending)] = None
        return weight.rows

    def attend(self, qkv: int, spec: AttentionSpec, gains: tuple[Any, Any] | None) -> _Input:
        self.caches = max(self.caches, spec.cache + 1)
        return lambda kind: Attention(spec._replace(cache=0), gains is not None, kind)

    def delta_net(
        self, qkvz: int, gates: int, spec: DeltaSpec, weights: DeltaWeights[Any]
    ) -> _Input:
        return lambda kind: DeltaNet(spec._replace(part=0), kind)

    def swiglu(self, x: _Input, gate_up: Weights) -> _Input:
        self._read(x, gate_up)
        return lambda kind: Product(gate_up.kind, gate_up.columns, Ending.SWIGLU, kind)

    def select_outputs(self, x: int) -> int:
        return x

    def _read(self, x: _Input, weight: Weights) -> None:
        kind, columns, basis = weight.kind, weight.columns, weight.basis
        producer = x(Kind.F32 if basis else kind)  # A rotation takes floats, as dense weights do.
        if basis and isinstance(producer, Norm):
            self.uses[Rotating(columns, basis.block, Way.NORMED, producer.epsilon, kind)] = None
        else:
            self.uses[producer] = None
            if basis:
                self.uses[Rotating(columns, basis.block, Way.INTO, feeds=kind)] = None
        self.bytes_read += kind.size(weight.rows * columns)
