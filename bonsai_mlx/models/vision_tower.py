"""Qwen3.5's vision tower, which turns an image into a row for each of its tokens.

The tower is a transformer over patches, in which every patch attends to every other. The patches go
token by token, so that the merger finds a token's four patches side by side.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.backends.encoder import Activation, EncoderOps, Linear, Rows
from bonsai_mlx.base.arrays import Bytes, Floats
from bonsai_mlx.formats.matrix import Matrix
from bonsai_mlx.models.encoder import EncoderLoader, LayerNorm
from bonsai_mlx.models.rope import Rope
from bonsai_mlx.models.vision_config import MERGE, VisionConfig

_ROPE_BASE = 10_000


@dataclass(frozen=True, eq=False)
class VisionBlock:
    """One of the tower's layers: attention and then an MLP, each after a LayerNorm."""

    heads: int
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear

    @classmethod
    def load(cls, loader: EncoderLoader, config: VisionConfig, index: int) -> Self:
        block = f"v.blk.{index}"
        return cls(
            config.heads,
            LayerNorm.load(loader, f"{block}.ln1", config.epsilon),
            loader.linear(f"{block}.attn_qkv"),
            loader.linear(f"{block}.attn_out"),
            LayerNorm.load(loader, f"{block}.ln2", config.epsilon),
            loader.linear(f"{block}.ffn_up"),
            loader.linear(f"{block}.ffn_down"),
        )

    def update(self, ops: EncoderOps, pieces: list[Rows], rope: list[Rows]) -> Iterator[None]:
        """Replace each piece with the block's result, and yield after each step of the work."""
        heads = []
        for x, table in zip(pieces, rope, strict=True):
            qkv = ops.linear(self.attention_norm(ops, x), self.qkv)
            heads.append(ops.split_heads(qkv, self.heads, table))
            ops.wait(heads[-1])
            yield
        keys = ops.join_keys(heads)
        for n, x in enumerate(pieces):
            attended = ops.linear(ops.attend(heads.pop(0), keys), self.output, add=x)
            hidden = ops.linear(self.mlp_norm(ops, attended), self.up, Activation.GELU_TANH)
            pieces[n] = ops.linear(hidden, self.down, add=attended)
            ops.wait(pieces[n])
            yield


class VisionTower:
    """The tower on one backend. Each part is loaded when the first image reaches it."""

    def __init__(
        self, config: VisionConfig, read: Callable[[str], Matrix], ops: EncoderOps
    ) -> None:
        """`read` gives a tensor by its name in an mmproj."""
        self._config, self._ops, self._loader = config, ops, EncoderLoader(ops, read)
        self._rope = Rope(config.head_size // 2, _ROPE_BASE, None, None)
        self._blocks: dict[int, VisionBlock] = {}

    def encode(self, pixels: Bytes) -> Generator[None, None, Floats]:
        """Return [tokens, output] for RGB pixels [height, width, 3] that fill whole tokens.

        This yields after each step of the work, so that its caller can do other work in between.
        """
        ops, patch = self._ops, self._config.patch
        height, width = pixels.shape[0] // patch, pixels.shape[1] // patch
        patches = pixels.reshape(height, patch, width, patch, 3).transpose(0, 2, 4, 1, 3)
        inputs = patches, self._positions(height, width), self._rope_table(height, width)
        pieces, rope = [], []
        for levels, positions, table in zip(
            *(self._cut(_by_token(x)) for x in inputs), strict=True
        ):
            values = ops.upload(levels / np.float32(127.5) - 1)
            pieces.append(ops.linear(values, self._patch_embedding, add=ops.upload(positions)))
            rope.append(ops.upload(table))
            ops.wait(pieces[-1])
            yield
        for index in range(self._config.blocks):
            if index not in self._blocks:
                self._blocks[index] = VisionBlock.load(self._loader, self._config, index)
                yield
            yield from self._blocks[index].update(ops, pieces, rope)
        return (yield from self._merge(pieces))

    def _merge(self, pieces: list[Rows]) -> Generator[None, None, Floats]:
        """Join each token's patches, and project them to the language model's width."""
        ops, (norm, up, down) = self._ops, self._merger
        patches = np.concatenate([ops.download(norm(ops, x)) for x in pieces])
        rows = []
        for tokens in self._cut(patches.reshape(len(patches) // MERGE**2, -1)):
            yield
            hidden = ops.linear(ops.upload(tokens), up, Activation.GELU_ERF)
            rows.append(ops.download(ops.linear(hidden, down)))
        return np.concatenate(rows)[:, : self._config.output]

    def _positions(self, height: int, width: int) -> Floats:
        """Return the learned position of each patch, [height, width, features]."""
        by_column = arithmetic.stretched(self._position_table, height).swapaxes(0, 1)
        return arithmetic.stretched(by_column, width).swapaxes(0, 1)

    def _rope_table(self, height: int, width: int) -> Floats:
        """Return each patch's RoPE table. Half of the pairs turn by its row, and half by column."""
        row = self._rope(list(range(height))).reshape(height, 1, 2, -1)
        column = self._rope(list(range(width))).reshape(1, width, 2, -1)
        return np.concatenate(np.broadcast_arrays(row, column), axis=-1)

    def _cut(self, rows: NDArray[Any]) -> list[NDArray[Any]]:
        return np.split(rows, range(self._ops.rows, len(rows), self._ops.rows))

    @cached_property
    def _position_table(self) -> Floats:
        side = self._config.table_side
        return self._loader.floats("v.position_embd.weight").reshape(side, side, -1)

    @cached_property
    def _patch_embedding(self) -> Linear:
        """The kernels for a video's two frames, added up, since a still image is both."""
        floats = self._loader.floats
        kernel = floats("v.patch_embd.weight") + floats("v.patch_embd.weight.1")
        matrix = Matrix.dense(kernel.reshape(self._config.width, -1))
        return self._ops.weight(matrix, floats("v.patch_embd.bias"))

    @cached_property
    def _merger(self) -> tuple[LayerNorm, Linear, Linear]:
        norm = LayerNorm.load(self._loader, "v.post_ln", self._config.epsilon)
        return norm, self._loader.linear("mm.0"), self._loader.linear("mm.2")


def _by_token(patches: NDArray[Any]) -> NDArray[Any]:
    """List [height, width, ...] as a row for each patch: token by token, and row by row in each."""
    height, width = patches.shape[:2]
    tokens = patches.reshape(height // MERGE, MERGE, width // MERGE, MERGE, -1)
    return tokens.swapaxes(1, 2).reshape(height * width, -1)
