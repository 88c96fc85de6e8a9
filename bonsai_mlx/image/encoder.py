"""From a prompt to the rows that steer a picture: the states of three of Qwen3's layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np

from bonsai_mlx.backends.arrays.protocol import Array, ArrayOps, Weight, pieces, rotated
from bonsai_mlx.backends.protocol import AttentionSpec
from bonsai_mlx.base.errors import ContextLengthError
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.formats.packed import Read, Shapes, joined
from bonsai_mlx.models.architecture import Loader, Role
from bonsai_mlx.models.qwen3 import Qwen3Config
from bonsai_mlx.models.rope import Rope
from bonsai_mlx.text.tokenizer import Tokenizer

ROWS = 512
DEPTHS = (9, 18, 27)
PADDING = "<|endoftext|>"

_TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

Lazy = Callable[[], Weight]


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    ids = tokenizer.encode_shielded(_TEMPLATE.format(tokenizer.shield(prompt)))
    if len(ids) > ROWS:
        raise ContextLengthError(
            f"With its template the prompt has {len(ids):,} tokens, and the model reads at most "
            f"{ROWS}. Shorten the prompt."
        )
    return ids


def shortened(config: Qwen3Config, vocabulary: int) -> Qwen3Config:
    """Later layers and the head never run."""
    return replace(config, vocabulary=vocabulary, layers=DEPTHS[-1], tied=True)


def shapes(config: Qwen3Config) -> Shapes:
    return {spec.hugging_face: spec.shape for spec in config.tensors()}


class Encoder:
    def __init__(self, config: Qwen3Config, read: Read, kit: ArrayOps, keep: bool) -> None:
        """Unless it is to `keep` them, each matrix is loaded for its one product, and let go."""
        self._config, self._read, self._kit = config, read, kit
        loader = _Loader(config, read, kit, keep)
        self._layers = config.load(cast(Loader, loader)).layers

    def encode(self, ids: list[int], padding: int, progress: Callable[[int, int], None]) -> Floats:
        """Return [ROWS, 3 * hidden]."""
        kit, states = self._kit, []
        table = self._read(self._config.tensor(Role.EMBEDDING).hugging_face)
        x = kit.array(table[ids + [padding] * (ROWS - len(ids))].floats())
        ops: Any = _Ops(kit, Rope(self._config)(list(range(ROWS))), len(ids))
        for done, (attention, feed_forward) in enumerate(self._layers):
            progress(done, len(self._layers))
            x = feed_forward(ops, attention(ops, x))
            if done + 1 in DEPTHS:
                states.append(kit.floats(x))
        return np.hstack(states)


class _Loader:
    def __init__(self, config: Qwen3Config, read: Read, kit: ArrayOps, keep: bool) -> None:
        self._names = {spec.name: spec.hugging_face for spec in config.tensors()}
        self._read, self._kit, self._keep = read, kit, keep

    def matrix(self, *names: str) -> Lazy:
        def load() -> Weight:
            return self._kit.matrix(joined([self._read(self._names[name]) for name in names]))

        return cache(load) if self._keep else load

    def vector(self, name: str) -> Array:
        return self._kit.array(self._read(self._names[name]).floats()[0])


class _Ops:
    """The operations of a Qwen3 layer, on all the rows at once, with no pages."""

    def __init__(self, kit: ArrayOps, turns: Floats, length: int) -> None:
        self._kit, self._turns = kit, kit.array(turns)
        # The mask is causal, and hides the padding even from itself.
        self._visible = np.minimum(np.arange(1, ROWS + 1, dtype=np.int32), length)
        self._pieces = pieces(ROWS, kit.tokens)
        self.rms_norm = kit.rms_norm

    def linear(self, x: Array, weight: Lazy, *, add: Array | None = None) -> Array:
        result = self._by_pieces(partial(self._kit.linear, weight=weight()), x)
        return result if add is None else result + add

    def swiglu(self, x: Array, gate_up: Lazy) -> Array:
        return self._by_pieces(partial(self._kit.swiglu, gate_up=gate_up()), x)

    def attend(self, qkv: Array, spec: AttentionSpec, gains: tuple[Array, Array]) -> Array:
        kit, heads, half = self._kit, qkv.reshape(ROWS, -1, spec.size), spec.size // 2
        first_value = spec.heads + spec.kv_heads

        def turned(x: Array, gain: Array, rows: slice) -> Array:
            x = kit.rms_norm(x, gain, spec.epsilon)
            return rotated(kit, x[..., :half], x[..., half:], self._turns[rows])

        def entries(rows: slice) -> tuple[Array, Array]:
            keys = turned(heads[rows, spec.heads : first_value], gains[1], rows)
            return keys, heads[rows, first_value:]

        def attended(rows: slice) -> Array:
            queries = turned(heads[rows, : spec.heads], gains[0], rows)
            return kit.attend(queries, keys, self._visible[rows])

        keys = kit.keys(kit.each(entries, self._pieces))
        return kit.join(kit.each(attended, self._pieces))

    def _by_pieces(self, work: Callable[[Array], Array], x: Array) -> Array:
        return self._kit.join(self._kit.each(work, (x[rows] for rows in self._pieces)))
