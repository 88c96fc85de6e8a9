"""The text encoder, which turns a prompt into the hidden states of three of Qwen3's layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np

from bonsai_mlx.backends.arrays.protocol import Array, ArrayOps, Weight, apply_rope, pieces
from bonsai_mlx.backends.protocol import AttentionSpec
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ContextLengthError
from bonsai_mlx.formats.affine import MatrixReader, Shapes, stack_stored
from bonsai_mlx.models.architecture import Loader, Role
from bonsai_mlx.models.qwen3 import Qwen3Config
from bonsai_mlx.text.tokenizer import Tokenizer

ROWS = 512  # Every prompt is padded to this many tokens.
DEPTHS = (9, 18, 27)  # The layers whose hidden states make up the encoding.
PADDING = "<|endoftext|>"

_TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

LazyWeight = Callable[[], Weight]


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Tokenize a prompt in its template. Raises ContextLengthError if it is too long."""
    ids = tokenizer.encode_shielded(_TEMPLATE.format(tokenizer.shield(prompt)))
    if len(ids) > ROWS:
        raise ContextLengthError(
            f"With its template the prompt has {len(ids):,} tokens, and the model reads at most "
            f"{ROWS}. Shorten the prompt."
        )
    return ids


def encoder_config(config: Qwen3Config, vocabulary: int) -> Qwen3Config:
    """Return the config without the head and the later layers, which never run."""
    return replace(config, vocabulary=vocabulary, layers=DEPTHS[-1], tied=True)


def shapes(config: Qwen3Config) -> Shapes:
    return {spec.hugging_face: spec.shape for spec in config.tensors()}


class Encoder:
    """Qwen3's own layers, run on array ops."""

    def __init__(self, config: Qwen3Config, read: MatrixReader, ops: ArrayOps, keep: bool) -> None:
        """Unless `keep` is set, each matrix is loaded for its one product and then freed."""
        self._config, self._read, self._ops = config, read, ops
        loader = _LazyLoader(config, read, ops, keep)
        self._layers = config.load(cast(Loader, loader)).layers

    def encode(self, ids: list[int], padding: int, progress: Callable[[int, int], None]) -> Floats:
        """Return [ROWS, 3 * hidden] for `ids`, which are filled up with the token `padding`."""
        ops, states = self._ops, []
        table = self._read(self._config.tensor(Role.EMBEDDING).hugging_face)
        x = ops.array(table[ids + [padding] * (ROWS - len(ids))].floats())
        layer_ops: Any = _LayerOps(ops, self._config.make_rope()(list(range(ROWS))), len(ids))
        for done, (attention, feed_forward) in enumerate(self._layers):
            progress(done, len(self._layers))
            x = feed_forward(layer_ops, attention(layer_ops, x))
            if done + 1 in DEPTHS:
                states.append(ops.floats(x))
        return np.hstack(states)


class _LazyLoader:
    """A `Loader` that defers reading each matrix until its product."""

    def __init__(self, config: Qwen3Config, read: MatrixReader, ops: ArrayOps, keep: bool) -> None:
        self._names = {spec.name: spec.hugging_face for spec in config.tensors()}
        self._read, self._ops, self._keep = read, ops, keep

    def matrix(self, *names: str) -> LazyWeight:
        def load() -> Weight:
            return self._ops.matrix(stack_stored([self._read(self._names[name]) for name in names]))

        return cache(load) if self._keep else load

    def vector(self, name: str) -> Array:
        return self.constant(self.floats(name))

    def floats(self, name: str) -> Floats:
        values: Floats = self._read(self._names[name]).floats()[0]
        return values

    def constant(self, values: Floats) -> Array:
        return self._ops.array(values)


class _LayerOps:
    """The operations of a Qwen3 layer, on all the rows at once, with no pages."""

    precision = Precision.F16  # Keys and values are not quantized.

    def __init__(self, ops: ArrayOps, rope_table: Floats, length: int) -> None:
        self._ops, self._turns = ops, ops.array(rope_table)
        # The mask is causal, and hides the padding even from itself.
        self._visible = np.minimum(np.arange(1, ROWS + 1, dtype=np.int32), length)
        self._pieces = pieces(ROWS, ops.tokens)
        self.rms_norm = ops.rms_norm

    def linear(self, x: Array, weight: LazyWeight, *, add: Array | None = None) -> Array:
        result = self._by_pieces(partial(self._ops.linear, weight=weight()), x)
        return result if add is None else result + add

    def swiglu(self, x: Array, gate_up: LazyWeight) -> Array:
        return self._by_pieces(partial(self._ops.swiglu, gate_up=gate_up()), x)

    def attend(self, qkv: Array, spec: AttentionSpec, gains: tuple[Array, Array]) -> Array:
        ops, heads, half = self._ops, qkv.reshape(ROWS, -1, spec.size), spec.size // 2
        first_value = spec.heads + spec.kv_heads

        def with_rope(x: Array, gain: Array, rows: slice) -> Array:
            x = ops.rms_norm(x, gain, spec.epsilon)
            return apply_rope(ops, x[..., :half], x[..., half:], self._turns[rows])

        def keys_and_values(rows: slice) -> tuple[Array, Array]:
            keys = with_rope(heads[rows, spec.heads : first_value], gains[1], rows)
            return keys, heads[rows, first_value:]

        def attended(rows: slice) -> Array:
            queries = with_rope(heads[rows, : spec.heads], gains[0], rows)
            return ops.attend(queries, keys, self._visible[rows])

        keys = ops.keys(ops.each(keys_and_values, self._pieces))
        return ops.join(ops.each(attended, self._pieces))

    def _by_pieces(self, work: Callable[[Array], Array], x: Array) -> Array:
        return self._ops.join(self._ops.each(work, (x[rows] for rows in self._pieces)))
