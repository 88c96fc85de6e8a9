"""The Ops of one step, made of MLX's built-in operations."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from bonsai_mlx.backends.lazy import silu
from bonsai_mlx.backends.mlx.delta_net import gated_delta_rule
from bonsai_mlx.backends.mlx.mirrors import consecutive
from bonsai_mlx.backends.mlx.weights import MlxWeights, product, rows
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec, DeltaWeights
from bonsai_mlx.backends.state import DELTA_HEAD, PAGE, StateLayout
from bonsai_mlx.backends.step import Indexes, Step


class StepState(NamedTuple):
    """The buffers that a step reads, and replaces with their new versions.

    A pool or a mirror is [KV index][key, value][KV head][dimension], as the bits of float16.
    """

    pools: list[mx.array]  # For each layer that attends.
    slots: list[list[mx.array]]  # For each span, two buffers for each DeltaNet layer.
    mirrors: list[list[mx.array]]  # For each span, like `pools`; empty if it has no mirror.


class MlxOps:
    """The operations of one step. Activations have the type `dtype`."""

    def __init__(
        self,
        layout: StateLayout,
        step: Step,
        ids: mx.array,
        state: StepState,
        dtype: mx.Dtype,
        converted: Callable[[mx.array, mx.Dtype], mx.array],
    ) -> None:
        """`converted` gives one of the backend's vectors in another type."""
        self._step, self._ids, self._state = step, ids, state
        self.precision = step.precision
        self._entry_shape = 2, layout.kv_heads, layout.head_size  # A token's keys and values.
        self._dtype, self._converted = dtype, converted
        stops = list(accumulate(span.stop - span.start for span in step.spans))
        self._tokens = [
            slice(*ends) for ends in pairwise([0, *stops])
        ]  # Each span's rows of the step.
        self._rope_tables: dict[tuple[int, mx.Dtype], tuple[mx.array, mx.array]] = {}

    def embed(self, table: MlxWeights) -> mx.array:
        ids = self._ids[: len(self._step.positions)]
        return rows(table, ids, self._dtype)

    def given(self, width: int) -> mx.array:
        assert self._step.given is not None and self._step.given.shape[1] == width
        return mx.array(self._step.given, self._dtype)

    def rms_norm(self, x: mx.array, gain: mx.array, epsilon: float) -> mx.array:
        return mx.fast.rms_norm(x, self._converted(gain, x.dtype), epsilon)

    def linear(self, x: mx.array, weight: MlxWeights, *, add: mx.array | None = None) -> mx.array:
        return product(x, weight) if add is None else product(x, weight) + add

    def attend(
        self, qkv: mx.array, spec: AttentionSpec, gains: tuple[mx.array, mx.array] | None
    ) -> mx.array:
        heads = qkv.reshape(qkv.shape[0], -1, spec.size)
        q, k, v = mx.split(heads, [-2 * spec.kv_heads, -spec.kv_heads], axis=1)
        q, gates = (q[:, 0::2], q[:, 1::2]) if spec.gated else (q, None)
        if gains:
            q = self.rms_norm(q, gains[0], spec.epsilon)
            k = self.rms_norm(k, gains[1], spec.epsilon)
        self._store(spec.cache, mx.stack([self._apply_rope(k, spec), v], axis=1))

        q, results = self._apply_rope(q, spec).astype(mx.float16), []
        for n, tokens in enumerate(self._tokens):
            cached = self._cached(spec.cache, n).transpose(1, 2, 0, 3)
            result = mx.fast.scaled_dot_product_attention(
                q[None, tokens].swapaxes(1, 2),
                cached[:1],
                cached[1:],
                scale=spec.size**-0.5,
                mask="causal",
            )
            results.append(result[0].swapaxes(0, 1).flatten(1))
        attended = mx.concatenate(results).astype(qkv.dtype)
        return attended if gates is None else attended * mx.sigmoid(gates.flatten(1))

    def delta_net(
        self, qkvz: mx.array, gates: mx.array, spec: DeltaSpec, weights: DeltaWeights[mx.array]
    ) -> mx.array:
        qkv, z = mx.split(qkvz, [-spec.value_heads * DELTA_HEAD], axis=1)
        inputs, results = mx.concatenate([qkv, gates], axis=1), []
        part = slice(2 * spec.part, 2 * spec.part + 2)
        spans, slots = self._step.spans, self._state.slots
        for span, tokens, slot in zip(spans, self._tokens, slots, strict=True):
            readouts, slot[part] = gated_delta_rule(slot[part], span, inputs[tokens], spec, weights)
            results.append(readouts)
        normalized = self.rms_norm(mx.concatenate(results), weights.gain, spec.epsilon)
        return silu(z) * normalized.flatten(1).astype(z.dtype)

    def swiglu(self, x: mx.array, gate_up: MlxWeights) -> mx.array:
        gate, up = mx.split(product(x, gate_up), 2, axis=1)
        return silu(gate) * up

    def select_outputs(self, x: mx.array) -> mx.array:
        if len(self._step.outputs) == len(x):
            return x
        return x[mx.array(self._step.outputs.tolist() or [0])]

    def _apply_rope(self, x: mx.array, spec: AttentionSpec) -> mx.array:
        """Apply RoPE: a pair (a, b) becomes (a, b) * cosine + (b, a) * (-sine, sine)."""
        dims = spec.rope_dims
        if (key := (dims, x.dtype)) not in self._rope_tables:
            cosine, sine = np.split(self._step.rope_table[:, None, None, :dims], 2, axis=-1)
            signed = np.concatenate([-sine, sine], axis=2)
            self._rope_tables[key] = mx.array(cosine, x.dtype), mx.array(signed, x.dtype)
        cosines, sines = self._rope_tables[key]
        pairs = mx.unflatten(x[..., :dims], 2, (2, -1))
        result = (pairs * cosines + pairs[:, :, ::-1] * sines).flatten(2)
        return mx.concatenate([result, x[..., dims:]], axis=2) if dims < spec.size else result

    def _store(self, layer: int, entries: mx.array) -> None:
        """Write the tokens' keys and values into the pool and the mirrors, in place."""
        if entries.dtype != mx.float16:
            entries = mx.clip(entries.astype(mx.float32), -65504, 65504).astype(mx.float16)
        words, (pools, _, mirrors) = entries.view(mx.uint16), self._state
        pools[layer] = mx.put_along_axis(pools[layer], self._pool_indexes, words.flatten(), axis=0)
        for n, indexes in self._mirror_indexes.items():
            own = words[self._tokens[n]].flatten()
            mirrors[n][layer] = mx.put_along_axis(mirrors[n][layer], indexes, own, axis=0)

    def _cached(self, layer: int, n: int) -> mx.array:
        """Span n's keys and values so far: [position, key or value, KV head, dimension]."""
        span, mirror = self._step.spans[n], self._state.mirrors[n]
        words = mirror[layer] if mirror else self._state.pools[layer]
        pages = words.view(mx.float16).reshape(-1, PAGE, *self._entry_shape)
        if not mirror:
            pages = pages[self._pages_in_pool[n]]
        return pages.flatten(0, 1)[: span.stop]

    @cached_property
    def _pages_in_pool(self) -> list[slice | mx.array]:
        """Each span's pages: a slice, which makes a view, or else indexes, which make a copy."""
        return [
            slice(pages[0], pages[-1] + 1) if consecutive(pages) else mx.array(list(pages))
            for pages in (span.pages for span in self._step.spans)
        ]

    @cached_property
    def _pool_indexes(self) -> mx.array:
        return self._indexes(self._step.written_pages * PAGE + self._step.positions % PAGE)

    @cached_property
    def _mirror_indexes(self) -> dict[int, mx.array]:
        mirrored = (n for n, mirror in enumerate(self._state.mirrors) if mirror)
        return {n: self._indexes(self._step.positions[self._tokens[n]]) for n in mirrored}

    def _indexes(self, kv_indexes: Indexes) -> mx.array:
        """The index of every word at these KV indexes of a pool or a mirror."""
        width = math.prod(self._entry_shape)
        return mx.array((kv_indexes[:, None] * width + np.arange(width)).astype(np.uint32).ravel())
