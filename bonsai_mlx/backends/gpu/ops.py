"""One step's operations, as launches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bonsai_mlx.backends.gpu import geometry
from bonsai_mlx.backends.gpu.device import Buffer, Device
from bonsai_mlx.backends.gpu.forms import ActivationFormat
from bonsai_mlx.backends.gpu.geometry import Ending, Heads, Tiling, Way
from bonsai_mlx.backends.gpu.tables import StepLayout, at_least_eight, query_tiles
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.gpu.weights import Basis, GpuWeights
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec, DeltaWeights


class Pending(NamedTuple):
    """An Input. Its last launch waits for the product, which says what form it wants."""

    tokens: int
    make: Callable[[ActivationFormat], Buffer]
    rotated: Callable[[ActivationFormat, Basis], Buffer] | None = (
        None  # If that launch can rotate too.
    )


def multiply(
    device: Device,
    tiling: Tiling,
    x: Buffer,
    w: GpuWeights,
    ending: Ending,
    add: Buffer | None = None,
    form: ActivationFormat = ActivationFormat.FLOATS,
) -> Buffer:
    call = geometry.product(tiling, w.qtype, w.rows, w.columns, x.shape[0], ending, form)
    return device.launch(call, [x, w.words, w.scales, w.row_count, x if add is None else add])[0]


def rotate(
    device: Device,
    x: Buffer,
    basis: Basis,
    way: Way,
    form: ActivationFormat = ActivationFormat.FLOATS,
    norm: tuple[Buffer, float] | None = None,
) -> Buffer:
    gain, epsilon = norm or (x, 0.0)
    call = geometry.rotate(basis.signs.shape[0], basis.block, way, epsilon, x.shape[0], form)
    return device.launch(call, [x, basis.signs, gain])[0]


def join(device: Device, parts: list[Buffer]) -> Buffer:
    """Lay Groups end to end, four arrays at a time."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) > 4:
        return join(device, [join(device, parts[n : n + 4]) for n in range(0, len(parts), 4)])
    call = geometry.join(sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return device.launch(call, (parts * 2)[:4])[0]


class GpuOps:
    """It sees the step only as a layout and buffers, so a recording of it holds for any values."""

    def __init__(
        self,
        device: Device,
        variant: Variant,
        layout: StepLayout,
        inputs: Sequence[Buffer],
        pools: list[Buffer],
        parts: list[Buffer],
    ) -> None:
        self._device, self._variant, self._layout = device, variant, layout
        self._ids, self._table, self._rotations, self._outputs, self._given, *self._spans = inputs
        self._pools, self._parts = pools, parts  # Each is replaced by its successor.
        self._tiles: dict[Heads, tuple[int, Buffer]] = {}

    def embed(self, table: GpuWeights) -> Buffer:
        call = geometry.embed(table.qtype, table.columns, self._layout.tokens)
        (rows,) = self._device.launch(call, [self._ids, table.words, table.scales])
        return rotate(self._device, rows, table.basis, Way.BACK) if table.basis else rows

    def given(self, width: int) -> Buffer:
        assert self._given.shape[1] == width
        return self._given

    def rms_norm(self, x: Buffer, gain: Buffer, epsilon: float) -> Pending:
        tokens, columns = x.shape
        made: dict[ActivationFormat, Buffer] = {}

        def make(form: ActivationFormat) -> Buffer:
            if form not in made:
                call = geometry.norm(columns, epsilon, tokens, form)
                (made[form],) = self._device.launch(call, [x, gain])
            return made[form]

        def rotated(form: ActivationFormat, basis: Basis) -> Buffer:
            return rotate(self._device, x, basis, Way.NORMED, form, (gain, epsilon))

        return Pending(tokens, make, rotated)

    def linear(self, x: Pending, weight: GpuWeights, *, add: Buffer | None = None) -> Buffer:
        return self._product(x, weight, Ending.PLAIN if add is None else Ending.RESIDUAL, add)

    def swiglu(self, x: Pending, gate_up: GpuWeights) -> Pending:
        return Pending(x.tokens, lambda form: self._product(x, gate_up, Ending.SWIGLU, None, form))

    def attend(
        self, qkv: Buffer, spec: AttentionSpec, gains: tuple[Buffer, Buffer] | None
    ) -> Pending:
        launch, variant = self._device.launch, self._variant
        precision, tokens, pages, *_ = self._layout
        heads = Heads.of(spec, precision)
        tiles, bounds = self._tiles_for(heads)
        queries, entries, places = launch(
            geometry.rope(heads, tokens, spec.epsilon if gains else None),
            [qkv, *(gains or (qkv, qkv)), self._rotations, self._table],
        )
        self._pools[spec.cache] = self._device.scatter(self._pools[spec.cache], places, entries)
        inputs = [queries, self._pools[spec.cache], self._table]

        def make(form: ActivationFormat) -> Buffer:
            if tiles:
                call = geometry.attend_prefill(variant, heads, tokens, tiles, form)
                return launch(call, [*inputs, bounds, qkv])[0]
            (partials,) = launch(geometry.attend_pages(variant, heads, tokens, pages), inputs)
            call = geometry.attend_merge(heads, tokens, form)
            return launch(call, [partials, self._table, qkv])[0]

        return Pending(tokens, make)

    def delta_net(
        self, qkvz: Buffer, gates: Buffer, spec: DeltaSpec, weights: DeltaWeights[Buffer]
    ) -> Pending:
        """Each span has a launch, since each slot has its own buffers."""
        device, parts, lengths = self._device, self._parts, self._layout.spans
        places = range(spec.part, len(parts), len(parts) // len(lengths))
        any_layer = spec._replace(part=0)

        def make(form: ActivationFormat) -> Buffer:
            results = []
            for tokens, span, at in zip(lengths, self._spans, places, strict=True):
                call = geometry.delta_net(any_layer, tokens, form)
                result, successor = device.launch(call, [qkvz, gates, *weights, span, parts[at]])
                parts[at] = device.copy(successor, into=parts[at])
                results.append(result)
            return join(device, results)

        return Pending(self._layout.tokens, make)

    def select_outputs(self, x: Buffer) -> Buffer:
        if self._layout.outputs == self._layout.tokens:
            return x
        return self._device.take(x, self._outputs, x.shape[1])

    def _tiles_for(self, heads: Heads) -> tuple[int, Buffer]:
        """The count of prefill attention's tiles, and their bounds. With none, decode's serves."""
        if self._layout.long and heads not in self._tiles:
            together = geometry.prefill_queries(self._variant, heads)
            bounds = query_tiles(self._layout.spans, heads.shared, together)
            self._tiles[heads] = len(bounds) // 2, self._device.upload(at_least_eight(bounds))
        return self._tiles.get(heads, (0, None))

    def _product(
        self,
        x: Pending,
        w: GpuWeights,
        ending: Ending,
        add: Buffer | None,
        form: ActivationFormat = ActivationFormat.FLOATS,
    ) -> Buffer:
        tiling = geometry.tiling(self._variant, w.qtype, x.tokens)
        if not w.basis:
            groups = x.make(tiling.form)
        elif x.rotated:
            groups = x.rotated(tiling.form, w.basis)
        else:  # A block spans many of its producer's threadgroups.
            groups = rotate(
                self._device, x.make(ActivationFormat.FLOATS), w.basis, Way.INTO, tiling.form
            )
        return multiply(self._device, tiling, groups, w, ending, add, form)
