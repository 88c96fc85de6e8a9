"""FLUX.2's diffusion transformer, which predicts the flow from noise to a picture.

Rows of text and rows of the picture attend to each other in every block. A double block has weights
for each of the two streams, and a single block has one set for both.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from bonsai_mlx.backends.arrays.protocol import Array, ArrayOps, Keys, Weight, apply_rope, pieces
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.affine import MatrixReader, Shapes, StoredMatrix
from bonsai_mlx.formats.fields import Fields

HEAD = 128
FEATURES = 128  # The width of a picture's token, which stands for 16 by 16 pixels.
TEXT, PICTURE = 0, 1  # The two streams.

_EPSILON, _ROPE_BASE, _TIME_FEATURES = 1e-6, 2000, 256
_MAX_SIZE = 1 << 16
# Settings that change the forward pass, with the only value that we implement.
_FIXED = {
    "attention_head_dim": HEAD,
    "axes_dims_rope": [HEAD // 4] * 4,
    "eps": _EPSILON,
    "guidance_embeds": False,
    "in_channels": FEATURES,
    "mlp_ratio": 3,
    "patch_size": 1,
    "rope_theta": _ROPE_BASE,
}
_TIME = "time_guidance_embed.timestep_embedder"
_SINGLE_MODULATION = "single_stream_modulation.linear"


class _Names(NamedTuple):
    """What a stream's tensors are called in a double block."""

    projections: tuple[str, str, str]
    gains: tuple[str, str]
    output: str
    feed_forward: str
    modulation: str


_STREAMS = (
    _Names(
        ("add_q_proj", "add_k_proj", "add_v_proj"),
        ("norm_added_q", "norm_added_k"),
        "to_add_out",
        "ff_context",
        "double_stream_modulation_txt.linear",
    ),
    _Names(
        ("to_q", "to_k", "to_v"),
        ("norm_q", "norm_k"),
        "to_out.0",
        "ff",
        "double_stream_modulation_img.linear",
    ),
)


@dataclass(frozen=True)
class Flux2Config:
    """The transformer's shape."""

    heads: int
    double_blocks: int
    single_blocks: int
    text_width: int

    @classmethod
    def from_json(cls, fields: Fields) -> Self:
        fields.require(_FIXED)
        keys = ("num_attention_heads", "num_layers", "num_single_layers", "joint_attention_dim")
        for key in keys:
            if not 0 < fields.get(key, int) <= _MAX_SIZE:
                raise ModelError(f"{fields.source}: {key} must be from 1 to {_MAX_SIZE:,}.")
        return cls(*(fields.get(key, int) for key in keys))

    @property
    def width(self) -> int:
        return self.heads * HEAD

    def shapes(self) -> Shapes:
        d = self.width
        shapes: Shapes = {
            "x_embedder": (d, FEATURES),
            "context_embedder": (d, self.text_width),
            f"{_TIME}.linear_1": (d, _TIME_FEATURES),
            f"{_TIME}.linear_2": (d, d),
            **{names.modulation: (6 * d, d) for names in _STREAMS},
            _SINGLE_MODULATION: (3 * d, d),
            "norm_out.linear": (2 * d, d),
            "proj_out": (FEATURES, d),
        }
        for block in _blocks(self.double_blocks):
            for names in _STREAMS:
                shapes |= {f"{block}.attn.{n}": (d, d) for n in (*names.projections, names.output)}
                shapes |= {f"{block}.attn.{name}": (HEAD,) for name in names.gains}
                shapes[f"{block}.{names.feed_forward}.linear_in"] = (6 * d, d)
                shapes[f"{block}.{names.feed_forward}.linear_out"] = (d, 3 * d)
        for block in _blocks(self.single_blocks, "single_"):
            shapes[f"{block}.attn.to_qkv_mlp_proj"] = (9 * d, d)
            shapes[f"{block}.attn.to_out"] = (d, 4 * d)
            shapes |= {f"{block}.attn.{name}": (HEAD,) for name in _STREAMS[PICTURE].gains}
        return {f"{module}.weight": shape for module, shape in shapes.items()}

    def working_bytes(self, tokens: int) -> int:
        """Six float32 arrays: a block's input and output, and keys and values in two layouts."""
        return 6 * 4 * self.width * tokens


def _blocks(count: int, prefix: str = "") -> Iterator[str]:
    return (f"{prefix}transformer_blocks.{index}" for index in range(count))


class _Piece(NamedTuple):
    """Some rows of one stream, with their rows of the RoPE table."""

    stream: int
    x: Array
    rope: Array


@dataclass(frozen=True, eq=False)
class _JointAttention:
    """One stream's projections for attention over the keys of both streams."""

    query: Weight
    key: Weight
    value: Weight
    query_gain: Array
    key_gain: Array

    def keys_and_values(self, ops: ArrayOps, x: Array, rope: Array) -> tuple[Array, Array]:
        keys = _heads(ops, ops.linear(x, self.key), self.key_gain, rope)
        return keys, ops.linear(x, self.value).reshape(keys.shape)

    def __call__(self, ops: ArrayOps, x: Array, rope: Array, keys: Keys) -> Array:
        return ops.attend(_heads(ops, ops.linear(x, self.query), self.query_gain, rope), keys)


def _heads(ops: ArrayOps, x: Array, gain: Array, rope: Array) -> Array:
    """Split x into heads, normalize each, and apply RoPE."""
    x = ops.rms_norm(x.reshape(len(x), -1, HEAD), gain, _EPSILON)
    return apply_rope(ops, x[..., 0::2], x[..., 1::2], rope)


def _modulated(ops: ArrayOps, x: Array, shift: Array, scale: Array) -> Array:
    """Adaptive LayerNorm, whose shift and scale depend on the noise level."""
    return ops.layer_norm(x, 1 + scale, shift, _EPSILON)


@dataclass(frozen=True, eq=False)
class _DoubleBlock:
    """One stream's half of a double block: attention, and then a feed-forward."""

    modulation: str
    attention: _JointAttention
    output: Weight
    gate_up: Weight
    down: Weight

    def __call__(self, ops: ArrayOps, piece: _Piece, modulation: Array, keys: Keys) -> Array:
        shift, scale, gate, later_shift, later_scale, later_gate = modulation
        attended = self.attention(ops, _modulated(ops, piece.x, shift, scale), piece.rope, keys)
        x = piece.x + gate * ops.linear(attended, self.output)
        hidden = ops.swiglu(_modulated(ops, x, later_shift, later_scale), self.gate_up)
        return x + later_gate * ops.linear(hidden, self.down)


@dataclass(frozen=True, eq=False)
class _SingleBlock:
    """A single block: attention and a feed-forward, side by side."""

    modulation: str
    attention: _JointAttention
    output: Weight
    gate_up: Weight

    def __call__(self, ops: ArrayOps, piece: _Piece, modulation: Array, keys: Keys) -> Array:
        shift, scale, gate = modulation
        x = _modulated(ops, piece.x, shift, scale)
        both = [self.attention(ops, x, piece.rope, keys), ops.swiglu(x, self.gate_up)]
        return piece.x + gate * ops.linear(ops.join(both, axis=1), self.output)


_Block = tuple[_DoubleBlock | _SingleBlock, ...]  # The weights for each stream.


class Flux2:
    """The transformer, with its weights loaded through a backend's array ops."""

    def __init__(self, config: Flux2Config, read: MatrixReader, ops: ArrayOps) -> None:
        self._ops, self._width = ops, config.width

        def stored(module: str) -> StoredMatrix:
            return read(f"{module}.weight")

        def attention(block: str, names: _Names, matrices: list[StoredMatrix]) -> _JointAttention:
            q, k = (ops.array(stored(f"{block}.attn.{name}").floats()[0]) for name in names.gains)
            query, key, value = map(ops.matrix, matrices)
            return _JointAttention(query, key, value, q, k)

        def double(block: str, names: _Names) -> _DoubleBlock:
            return _DoubleBlock(
                names.modulation,
                attention(block, names, [stored(f"{block}.attn.{n}") for n in names.projections]),
                ops.matrix(stored(f"{block}.attn.{names.output}")),
                ops.matrix(stored(f"{block}.{names.feed_forward}.linear_in")),
                ops.matrix(stored(f"{block}.{names.feed_forward}.linear_out")),
            )

        def single(block: str) -> _SingleBlock:
            fused, d = stored(f"{block}.attn.to_qkv_mlp_proj"), config.width
            return _SingleBlock(
                _SINGLE_MODULATION,
                attention(block, _STREAMS[PICTURE], [fused[rows] for rows in pieces(3 * d, d)]),
                ops.matrix(stored(f"{block}.attn.to_out")),
                ops.matrix(fused[3 * d :]),
            )

        outer = (name.removesuffix(".weight") for name in config.shapes() if "blocks" not in name)
        self._non_block = {module: ops.matrix(stored(module)) for module in outer}
        self._blocks: list[_Block] = [
            tuple(double(block, names) for names in _STREAMS)
            for block in _blocks(config.double_blocks)
        ]
        for block in _blocks(config.single_blocks, "single_"):
            shared = single(block)
            self._blocks.append((shared, shared))

    def velocity(
        self, latents: Floats, text: Floats, noise: float, progress: Callable[[int, int], None]
    ) -> Floats:
        """Predict the flow at latents [rows, columns, FEATURES], whose noise level is `noise`."""
        ops, modulations = self._ops, self._modulations(noise)
        state = self._embed(TEXT, "context_embedder", text, _rope_table(1, 1, len(text)))
        rope = _rope_table(len(latents), latents.shape[1], 1)
        state += self._embed(PICTURE, "x_embedder", latents.reshape(-1, FEATURES), rope)

        def keys_and_values(block: _Block, piece: _Piece) -> tuple[Array, Array]:
            half = block[piece.stream]
            x = _modulated(ops, piece.x, *modulations[half.modulation][:2])
            return half.attention.keys_and_values(ops, x, piece.rope)

        def advance(block: _Block, keys: Keys, piece: _Piece) -> _Piece:
            half = block[piece.stream]
            return piece._replace(x=half(ops, piece, modulations[half.modulation], keys))

        def output(piece: _Piece) -> Array:
            scale, shift = modulations["norm_out.linear"]
            return ops.linear(_modulated(ops, piece.x, shift, scale), self._non_block["proj_out"])

        for done, block in enumerate(self._blocks):
            progress(done, len(self._blocks))
            keys = ops.keys(ops.each(partial(keys_and_values, block), state))
            if block is self._blocks[-1]:  # Nothing reads the text's rows again.
                state = [piece for piece in state if piece.stream == PICTURE]
            state = ops.each(partial(advance, block, keys), state)
            del keys
        return ops.floats(ops.join(ops.each(output, state))).reshape(latents.shape)

    def _embed(self, stream: int, module: str, x: Floats, rope: Floats) -> list[_Piece]:
        ops, weight = self._ops, self._non_block[module]

        def piece(rows: slice) -> _Piece:
            return _Piece(stream, ops.linear(ops.array(x[rows]), weight), ops.array(rope[rows]))

        return ops.each(piece, pieces(len(x), ops.tokens))

    def _modulations(self, noise: float) -> dict[str, Array]:
        """The shifts, scales and gates that all blocks share, each set as [count, width]."""
        ops, half = self._ops, _TIME_FEATURES // 2
        angles = 1000 * noise * 10000 ** (-np.arange(half)[None] / half)
        time = ops.array(_cosines_and_sines(angles))
        for module in (f"{_TIME}.linear_1", f"{_TIME}.linear_2"):
            time = ops.silu(ops.linear(time, self._non_block[module]))
        modules = [module for module in self._non_block if module.endswith(".linear")]
        sets = ops.each(lambda module: ops.linear(time, self._non_block[module]), modules)
        return {m: x.reshape(-1, self._width) for m, x in zip(modules, sets, strict=True)}


def _rope_table(rows: int, columns: int, words: int) -> Floats:
    """RoPE over four axes, each with a quarter of a head. The first, for time, stays at 0."""
    positions = np.indices((1, rows, columns, words)).reshape(4, -1).T
    frequencies = _ROPE_BASE ** (-np.arange(HEAD // 8) / (HEAD // 8))
    return _cosines_and_sines((positions[..., None] * frequencies).reshape(len(positions), -1))


def _cosines_and_sines(angles: np.ndarray) -> Floats:
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
