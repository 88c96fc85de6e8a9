"""The Ops of one step on a GPU, as kernel launches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bonsai_mlx.backends.gpu import geometry
from bonsai_mlx.backends.gpu.activations import ActivationFormat
from bonsai_mlx.backends.gpu.device import Buffer, Device
from bonsai_mlx.backends.gpu.geometry import Epilogue, HadamardMode, Tiling
from bonsai_mlx.backends.gpu.tables import StepLayout, at_least_eight, query_tiles
from bonsai_mlx.backends.gpu.variant import Variant
from bonsai_mlx.backends.gpu.weights import GpuHadamard, GpuWeights
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec, DeltaWeights


class LazyInput(NamedTuple):
    """A product's input, not yet launched: the product calls `make` with the format it needs."""

    tokens: int
    make: Callable[[ActivationFormat], Buffer]
    # Set if the same launch can also do a Hadamard rotation.
    make_rotated: Callable[[ActivationFormat, GpuHadamard], Buffer] | None = None


def multiply(
    device: Device,
    tiling: Tiling,
    x: Buffer,
    w: GpuWeights,
    epilogue: Epilogue,
    add: Buffer | None = None,
    fmt: ActivationFormat = ActivationFormat.FLOATS,
) -> Buffer:
    """Launch a matrix product. `x` is in the tiling's format, and `fmt` is SwiGLU's result's."""
    call = geometry.product(tiling, w.qtype, w.rows, w.columns, x.shape[0], epilogue, fmt)
    return device.launch(call, [x, w.words, w.scales, w.row_count, x if add is None else add])[0]


def rotate(
    device: Device,
    x: Buffer,
    rotation: GpuHadamard,
    mode: HadamardMode,
    fmt: ActivationFormat = ActivationFormat.FLOATS,
    norm: tuple[Buffer, float] | None = None,
) -> Buffer:
    """Launch a Hadamard rotation. `norm` is the gain and epsilon for the mode NORMED."""
    gain, epsilon = norm or (x, 0.0)
    call = geometry.rotate(rotation.signs.shape[0], rotation.block, mode, epsilon, x.shape[0], fmt)
    return device.launch(call, [x, rotation.signs, gain])[0]


def join(device: Device, parts: list[Buffer]) -> Buffer:
    """Concatenate arrays of activations by token, four arrays at a time."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) > 4:
        return join(device, [join(device, parts[n : n + 4]) for n in range(0, len(parts), 4)])
    call = geometry.join(sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return device.launch(call, (parts + parts)[:4])[0]  # The grid leaves out the repeats.


class GpuOps:
    """Launches the kernels for one step.

    The step comes only as a layout and buffers, so a recording holds for any values in them.
    """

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
        self.precision = layout.precision
        self._ids, self._table, self._rope_table, self._outputs, self._given, *self._spans = inputs
        self._pools, self._parts = pools, parts  # The step puts its new state into these lists.
        self._tiles: dict[AttentionSpec, tuple[int, Buffer]] = {}

    def embed(self, table: GpuWeights) -> Buffer:
        call = geometry.embed(table.qtype, table.columns, self._layout.tokens)
        (rows,) = self._device.launch(call, [self._ids, table.words, table.scales])
        if not table.rotation:
            return rows
        return rotate(self._device, rows, table.rotation, HadamardMode.INVERSE)

    def given(self, width: int) -> Buffer:
        assert self._given.shape[1] == width
        return self._given

    def rms_norm(self, x: Buffer, gain: Buffer, epsilon: float) -> LazyInput:
        tokens, columns = x.shape

        def make_rotated(fmt: ActivationFormat, rotation: GpuHadamard) -> Buffer:
            return rotate(self._device, x, rotation, HadamardMode.NORMED, fmt, (gain, epsilon))

        made: dict[ActivationFormat, Buffer] = {}  # Several products may read one norm.

        def make(fmt: ActivationFormat) -> Buffer:
            if fmt not in made:
                call = geometry.norm(columns, epsilon, tokens, fmt)
                (made[fmt],) = self._device.launch(call, [x, gain])
            return made[fmt]

        return LazyInput(tokens, make, make_rotated)

    def linear(self, x: LazyInput, weight: GpuWeights, *, add: Buffer | None = None) -> Buffer:
        epilogue = Epilogue.PLAIN if add is None else Epilogue.RESIDUAL
        return multiply(self._device, *self._operand(x, weight), weight, epilogue, add)

    def swiglu(self, x: LazyInput, gate_up: GpuWeights) -> LazyInput:
        def make(fmt: ActivationFormat) -> Buffer:
            tiling, groups = self._operand(x, gate_up)
            return multiply(self._device, tiling, groups, gate_up, Epilogue.SWIGLU, fmt=fmt)

        return LazyInput(x.tokens, make)

    def attend(
        self, qkv: Buffer, spec: AttentionSpec, gains: tuple[Buffer, Buffer] | None
    ) -> LazyInput:
        launch, variant = self._device.launch, self._variant
        precision, tokens, pages, *_ = self._layout
        layer, spec = spec.cache, spec._replace(cache=0)  # So that all layers share their calls.
        tiles, bounds = self._prefill_tiles(spec)
        queries, entries, indexes = launch(
            geometry.rope(spec, precision, tokens, gains is not None),
            [qkv, *(gains or (qkv, qkv)), self._rope_table, self._table],
        )
        self._pools[layer] = self._device.scatter(self._pools[layer], indexes, entries)
        inputs = [queries, self._pools[layer], self._table]

        def make(fmt: ActivationFormat) -> Buffer:
            if tiles:
                call = geometry.attend_prefill(variant, spec, precision, tokens, tiles, fmt)
                return launch(call, [*inputs, bounds, qkv])[0]
            split = geometry.attend_pages(variant, spec, precision, tokens, pages)
            (partials,) = launch(split, inputs)
            merge = geometry.attend_merge(spec, precision, tokens, fmt)
            return launch(merge, [partials, self._table, qkv])[0]

        return LazyInput(tokens, make)

    def delta_net(
        self, qkvz: Buffer, gates: Buffer, spec: DeltaSpec, weights: DeltaWeights[Buffer]
    ) -> LazyInput:
        """Launch the kernel once for each span, since each slot has its own buffers."""
        device, parts, lengths = self._device, self._parts, self._layout.spans
        indexes = range(spec.part, len(parts), len(parts) // len(lengths))
        any_layer = spec._replace(part=0)

        def make(fmt: ActivationFormat) -> Buffer:
            results = []
            for tokens, span, at in zip(lengths, self._spans, indexes, strict=True):
                call = geometry.delta_net(any_layer, tokens, fmt)
                result, new_part = device.launch(call, [qkvz, gates, *weights, span, parts[at]])
                parts[at] = device.copy(new_part, into=parts[at])
                results.append(result)
            return join(device, results)

        return LazyInput(self._layout.tokens, make)

    def select_outputs(self, x: Buffer) -> Buffer:
        if self._layout.outputs == self._layout.tokens:
            return x
        return self._device.take(x, self._outputs, x.shape[1])

    def _prefill_tiles(self, spec: AttentionSpec) -> tuple[int, Buffer]:
        """Return the count of `attend_prefill`'s tiles and their bounds, or 0 to split by page."""
        if self._layout.long and spec not in self._tiles:
            together = geometry.prefill_queries(self._variant, spec, self.precision)
            bounds = query_tiles(self._layout.spans, spec.heads // spec.kv_heads, together)
            self._tiles[spec] = len(bounds) // 2, self._device.upload(at_least_eight(bounds))
        return self._tiles.get(spec, (0, None))

    def _operand(self, x: LazyInput, w: GpuWeights) -> tuple[Tiling, Buffer]:
        """Choose a product's tiling, and launch x in the format and the basis that it needs."""
        flat = geometry.is_flat(w.qtype, w.rows)
        tiling = geometry.tiling(self._variant, w.qtype, x.tokens, flat)
        fmt = tiling.input_format
        if not w.rotation:
            return tiling, x.make(fmt)
        if x.make_rotated:
            return tiling, x.make_rotated(fmt, w.rotation)
        # A Hadamard block spans many of the producer's threadgroups, so it needs its own launch.
        floats = x.make(ActivationFormat.FLOATS)
        return tiling, rotate(self._device, floats, w.rotation, HadamardMode.FORWARD, fmt)
