"""One step's operations, as kernel launches. Decode takes ten for each layer."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends.lazy import small_array
from bonsai_mlx.backends.step import PAGE, Step, head_words
from bonsai_mlx.errors import BackendError
from bonsai_mlx.formats.config import Config
from bonsai_mlx.metal.gpu import Gpu, Shape
from bonsai_mlx.metal.weights import DENSE_KINDS, ROW_MULTIPLE, Weights

GROUP_WORDS = 28  # The size of common.metal's Group.
MAX_THREADS = 256  # Registers can hold a threadgroup well below Metal's limit of 1,024.
FEW_TOKENS = 8  # Up to here a step uses the decode kernels. Untuned.

_PLAIN, _RESIDUAL, _SWIGLU = range(3)


@dataclass(frozen=True)
class Variant:
    """Choices that change the speed and never the bits."""

    popcount: bool = True
    gemv_tiles: int = 2
    gemm_down: int = 4  # 0 sends prefill through the GEMV kernel.
    gemm_across: int = 2
    prefill_queries: int = 4


class Quantized(NamedTuple):
    groups: mx.array  # [tokens, columns / 32, GROUP_WORDS]
    floats: mx.array | None = None


def _groups(tokens: int, columns: int) -> tuple[Shape, mx.Dtype]:
    return (tokens, columns // 32, GROUP_WORDS), mx.uint32


class MetalOps:
    def __init__(
        self,
        gpu: Gpu,
        variant: Variant,
        config: Config,
        step: Step,
        ids: mx.array,
        pools: list[mx.array],
    ) -> None:
        self._launch, self._variant, self._config = gpu.launch, variant, config
        self._step, self._ids, self._pools = step, ids, pools
        self._epsilon = mx.array(config.norm_epsilon, mx.float32)
        self._rotations = mx.array(step.rotations)
        self._tables = [small_array(x) for x in (step.positions, step.first_pages, step.pages)]
        self._heads = {
            "HEADS": config.heads,
            "KV_HEADS": config.kv_heads,
            "SIZE": config.head_dim,
            "BITS": step.kv_bits,
        }

    def embed(self, table: Weights) -> mx.array:
        tokens, kind = len(self._step.positions), table.kind
        return self._launch(
            "embed_dense" if kind.dense else "embed",
            [self._ids, *table.arrays],
            [((tokens, table.columns), mx.float32)],
            (table.columns, tokens),
            BITS=kind.bits,
            KIND=DENSE_KINDS.get(kind, 0),
            COLUMNS=table.columns,
        )[0]

    def rms_norm(self, x: mx.array, gain: mx.array) -> Quantized:
        tokens, columns = x.shape
        outputs = [(x.shape, mx.float32), _groups(tokens, columns)]
        grid = (columns // 4, tokens)
        floats, groups = self._launch(
            "norm", [x, gain, self._epsilon], outputs, grid, COLUMNS=columns
        )
        return Quantized(groups, floats)

    def linear(self, x: Quantized, weight: Weights, *, add: mx.array | None = None) -> mx.array:
        if weight.kind.dense:
            return self._dense(x, weight, add)
        if self._is_gemm(x):
            return self._gemm(x, weight, add)
        return self._gemv(x, weight, _PLAIN if add is None else _RESIDUAL, add)

    def swiglu(self, x: Quantized, gate_up: Weights) -> Quantized:
        if not gate_up.kind.dense and not self._is_gemm(x):
            return Quantized(self._gemv(x, gate_up, _SWIGLU))
        tokens, columns = x.groups.shape[0], gate_up.rows // 2
        inputs, outputs = [self.linear(x, gate_up)], [_groups(tokens, columns)]
        return Quantized(
            *self._launch("swiglu", inputs, outputs, (columns, tokens), COLUMNS=columns)
        )

    def attend(
        self, qkv: mx.array, layer: int, gains: tuple[mx.array, mx.array] | None
    ) -> Quantized:
        c, tokens = self._config, qkv.shape[0]
        queries, entries = self._launch(
            "rope",
            [qkv, *(gains or (qkv, qkv)), self._rotations, self._epsilon],
            [((tokens, c.heads, c.head_dim), mx.float32), (self._places.shape, mx.uint16)],
            (32 * (c.heads + 2 * c.kv_heads), tokens),
            NORMS=gains is not None,
            **self._heads,
        )
        # The only stock operation. Nothing else holds the old pool, so MLX writes in place.
        self._pools[layer] = mx.put_along_axis(self._pools[layer], self._places, entries, axis=0)
        inputs = [queries, self._pools[layer], *self._tables]
        few = all(span.stop - span.start <= FEW_TOKENS for span in self._step.spans)
        return Quantized(self._attend_decode(inputs) if few else self._attend_prefill(inputs))

    def select_outputs(self, x: mx.array) -> mx.array:
        wanted = self._step.outputs.tolist() or [0]  # A launch cannot be empty.
        return x if len(wanted) == x.shape[0] else mx.take(x, mx.array(wanted), axis=0)

    def _is_gemm(self, x: Quantized) -> bool:
        return x.groups.shape[0] > FEW_TOKENS and self._variant.gemm_down > 0

    def _gemv(self, x: Quantized, w: Weights, ending: int, add: mx.array | None = None) -> mx.array:
        tokens, tiles = x.groups.shape[0], 4 if ending == _SWIGLU else self._variant.gemv_tiles
        work = 4 * tiles * -(-w.columns // 256)
        threads = min(MAX_THREADS, -(-max(work, 16 * tiles) // 32) * 32)
        output = (
            _groups(tokens, w.rows // 2) if ending == _SWIGLU else ((tokens, w.rows), mx.float32)
        )
        return self._launch(
            "gemv",
            [x.groups, *w.arrays, self._rotations if add is None else add],  # Any floats will do.
            [output],
            (-(-w.rows // (16 * tiles)) * threads, tokens),
            threads,
            BITS=w.kind.bits,
            ROWS=w.rows,
            COLUMNS=w.columns,
            POPCOUNT=self._variant.popcount,
            TILES=tiles,
            THREADS=threads,
            ENDING=ending,
            Output=output[1],
        )[0]

    def _gemm(self, x: Quantized, w: Weights, add: mx.array | None) -> mx.array:
        tokens, down, across = x.groups.shape[0], self._variant.gemm_down, self._variant.gemm_across
        return self._launch(
            "gemm",
            [x.groups, *w.arrays, self._rotations if add is None else add],
            [((tokens, w.rows), mx.float32)],
            (4 * (w.rows + -w.rows % ROW_MULTIPLE) // across, -(-tokens // (8 * down))),
            BITS=w.kind.bits,
            ROWS=w.rows,
            COLUMNS=w.columns,
            DOWN=down,
            ACROSS=across,
            RESIDUAL=add is not None,
        )[0]

    def _dense(self, x: Quantized, w: Weights, add: mx.array | None) -> mx.array:
        if x.floats is None or add is not None:
            raise BackendError("On Metal, only the embedding and the head may be dense.")
        tokens = x.floats.shape[0]
        return self._launch(
            "gemv_dense",
            [x.floats, *w.arrays],
            [((tokens, w.rows), mx.float32)],
            (w.rows + -w.rows % ROW_MULTIPLE, tokens),
            KIND=DENSE_KINDS[w.kind],
            ROWS=w.rows,
            COLUMNS=w.columns,
        )[0]

    def _attend_decode(self, inputs: list[mx.array]) -> mx.array:
        c, tokens = self._config, inputs[0].shape[0]
        width = c.heads * c.head_dim
        together = max(n for n in (1, 2, 3, 4) if c.heads // c.kv_heads % n == 0)
        pages = max(len(span.pages) for span in self._step.spans)
        (partials,) = self._launch(
            "attend_pages",
            inputs,
            [((tokens, c.heads, pages, c.head_dim + 2), mx.float32)],
            (32 * c.heads // together, pages, tokens),
            32,
            COUNT=together,
            **self._heads,
        )
        inputs, outputs = [partials, self._tables[0]], [_groups(tokens, width)]
        return self._launch("attend_merge", inputs, outputs, (width, tokens), **self._heads)[0]

    def _attend_prefill(self, inputs: list[mx.array]) -> mx.array:
        c, (tiles, count) = self._config, self._query_tiles
        return self._launch(
            "attend_prefill",
            [*inputs, tiles],
            [_groups(inputs[0].shape[0], c.heads * c.head_dim)],
            (32 * c.kv_heads, count),
            COUNT=self._variant.prefill_queries,
            **self._heads,
        )[0]

    @cached_property
    def _query_tiles(self) -> tuple[mx.array, int]:
        shared, size = self._config.heads // self._config.kv_heads, self._variant.prefill_queries
        tiles, first = [], 0
        for span in self._step.spans:
            end = first + (span.stop - span.start) * shared
            tiles += [(n, min(n + size, end) - 1) for n in range(first, end, size)]
            first = end
        return small_array(np.array(tiles, np.int32).ravel()), len(tiles)

    @cached_property
    def _places(self) -> mx.array:
        """Where in a layer's pool each word of the step's keys and values belongs."""
        step, kv_heads = self._step, self._config.kv_heads
        words = head_words(self._config, step.kv_bits)
        word, slot = np.arange(words), (step.positions % PAGE)[:, None]
        within = np.stack([word * PAGE + slot, (PAGE + slot) * words + word], axis=1)
        blocks = step.written_pages[:, None].astype(np.int64) * kv_heads + np.arange(kv_heads)
        places = blocks[:, :, None, None] * (2 * PAGE * words) + within[:, None]
        return mx.array(places.astype(np.uint32).ravel())
