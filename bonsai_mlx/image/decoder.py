"""The VAE's decoder, from latents to pixels.

To save memory, a layer's result is a list of strips, [rows, columns, channels] each, which the next
layer frees as it goes. Every norm takes its statistics from all the strips, so the picture has no
seams.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from bonsai_mlx.backends.arrays.protocol import Array, ArrayOps, pieces
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.affine import MatrixReader, Shapes
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Matrix
from bonsai_mlx.models.flux2 import FEATURES

Strips = list[Array]
Layer = Callable[[Array], Array]

_LATENT, _GROUPS, _LEVELS, _RESNETS = FEATURES // 4, 32, 4, 3
_EPSILON, _LATENT_EPSILON = 1e-6, 1e-4
_FIXED = {
    "act_fn": "silu",
    "batch_norm_eps": _LATENT_EPSILON,
    "latent_channels": _LATENT,
    "layers_per_block": _RESNETS - 1,
    "norm_num_groups": _GROUPS,
}
_ATTENTION = "decoder.mid_block.attentions.0"


@dataclass(frozen=True)
class VaeConfig:
    """The decoder's shape."""

    widths: tuple[int, ...]  # The channels at each size, the largest size first.

    @classmethod
    def from_json(cls, fields: Fields) -> Self:
        fields.require(_FIXED)
        widths = fields.items("block_out_channels", int)
        widths = fields.items("decoder_block_out_channels", int, widths)
        if len(widths) != _LEVELS or any(width < 1 or width % _GROUPS for width in widths):
            raise ModelError(
                f"{fields.source}: block_out_channels must be {_LEVELS} multiples of {_GROUPS}."
            )
        return cls(tuple(widths))

    def layers(self) -> Iterator[tuple[str, int, int]]:
        """Each resnet, attention and upsampler in turn, with its channels before and after."""
        width = self.widths[-1]
        for name in ("resnets.0", "attentions.0", "resnets.1"):
            yield f"decoder.mid_block.{name}", width, width
        for level, outputs in enumerate(reversed(self.widths)):
            for index in range(_RESNETS):
                yield f"decoder.up_blocks.{level}.resnets.{index}", width, outputs
                width = outputs
            if level < _LEVELS - 1:
                yield f"decoder.up_blocks.{level}.upsamplers.0.conv", width, width

    def shapes(self) -> Shapes:
        weights: Shapes = {
            "post_quant_conv": (_LATENT, _LATENT, 1, 1),
            "decoder.conv_in": (self.widths[-1], _LATENT, 3, 3),
            "decoder.conv_norm_out": (self.widths[0],),
            "decoder.conv_out": (3, self.widths[0], 3, 3),
        }
        for name, before, after in self.layers():
            if name == _ATTENTION:
                weights[f"{name}.group_norm"] = (after,)
                weights |= {f"{name}.to_{n}": (after, after) for n in ("q", "k", "v", "out.0")}
            elif "upsamplers" in name:
                weights[name] = (after, after, 3, 3)
            else:
                for n, inputs in ((1, before), (2, after)):
                    weights[f"{name}.norm{n}"] = (inputs,)
                    weights[f"{name}.conv{n}"] = (after, inputs, 3, 3)
                if before != after:
                    weights[f"{name}.conv_shortcut"] = (after, before, 1, 1)
        return {
            **{f"{module}.weight": shape for module, shape in weights.items()},
            **{f"{module}.bias": shape[:1] for module, shape in weights.items()},
            **dict.fromkeys(("bn.running_mean", "bn.running_var"), (FEATURES,)),
        }

    def working_bytes(self, pixels: int) -> int:
        """Memory at full size, for an upsampler's result or a resnet's input and middle."""
        return 4 * max(self.widths[1], 2 * self.widths[0]) * pixels


class _Window(NamedTuple):
    """A strip, and the row that touches it on each side where there is one."""

    above: list[Array]
    strip: Array
    below: list[Array]


def _drained(strips: Strips) -> Iterator[Array]:
    """Yield the strips while emptying the list, so that each is freed after its use."""
    while strips:
        yield strips.pop(0)


def _windows(strips: Strips) -> Iterator[_Window]:
    """Yield each strip with its neighbouring rows. This empties the list."""
    above: list[Array] = []
    for strip in _drained(strips):
        yield _Window(above, strip, [strips[0][:1]] if strips else [])
        above = [strip[-1:]]


class VaeDecoder:
    """The decoder, with its weights loaded through a backend's array ops."""

    def __init__(self, config: VaeConfig, read: MatrixReader, ops: ArrayOps) -> None:
        self._config, self._ops = config, ops
        shapes = config.shapes()
        self._vectors = {n: read(n).floats()[0] for n, shape in shapes.items() if len(shape) == 1}
        self._weights = {}
        for name in shapes.keys() - self._vectors.keys():
            stored = read(name)
            if isinstance(stored, Matrix):  # The channels of a kernel go last.
                values = np.moveaxis(stored.data.reshape(shapes[name]), 1, -1)
                stored = Matrix.dense(values.reshape(len(values), -1))
            self._weights[name.removesuffix(".weight")] = ops.matrix(stored)

    def decode(self, latents: Floats, progress: Callable[[int, int], None]) -> Floats:
        """From [rows, columns, FEATURES] to 16 times the rows and columns of RGB, from -1 to 1."""
        ops, (rows, columns, _) = self._ops, latents.shape
        spread = np.sqrt(self._vectors["bn.running_var"] + _LATENT_EPSILON)
        latents = latents * spread + self._vectors["bn.running_mean"]
        patches = latents.reshape(rows, columns, _LATENT, 2, 2)
        whole = patches.transpose(0, 3, 1, 4, 2).reshape(2 * rows, 2 * columns, _LATENT)
        x = [ops.array(whole[some]) for some in pieces(len(whole), ops.strip)]
        x = ops.each(partial(self._linear, "post_quant_conv"), x)
        x = ops.each(partial(self._convolve, "decoder.conv_in", lambda x: x), _windows(x))

        layers = list(self._config.layers())
        for done, (name, before, after) in enumerate(layers):
            progress(done, len(layers))
            if name == _ATTENTION:
                x = self._attention(x)
            elif "upsamplers" in name:
                x = ops.each(partial(self._upsample, name), _windows(x))
            else:
                x = self._resnet(name, x, narrows=before != after)
        x = ops.each(self._activated("decoder.conv_norm_out", "decoder.conv_out", x), _windows(x))
        return ops.floats(ops.join(x))

    def _resnet(self, name: str, x: Strips, narrows: bool) -> Strips:
        first = self._activated(f"{name}.norm1", f"{name}.conv1", x)

        def shortcut(strip: Array) -> Array:
            return self._linear(f"{name}.conv_shortcut", strip) if narrows else strip

        pairs = self._ops.each(lambda w: (first(w), shortcut(w.strip)), _windows(x))
        middle, x = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        del pairs
        second = self._activated(f"{name}.norm2", f"{name}.conv2", middle)
        return self._ops.each(
            lambda pair: second(pair[0]) + pair[1], zip(_windows(middle), _drained(x), strict=True)
        )

    def _attention(self, x: Strips) -> Strips:
        ops, norm = self._ops, self._norm(f"{_ATTENTION}.group_norm", x)

        def head(part: str, strip: Array) -> Array:
            projected = self._linear(f"{_ATTENTION}.to_{part}", norm(strip))
            return projected.reshape(-1, 1, strip.shape[-1])

        def attended(strip: Array) -> Array:
            result = ops.attend(head("q", strip), keys).reshape(strip.shape)
            return strip + self._linear(f"{_ATTENTION}.to_out.0", result)

        keys = ops.keys(ops.each(lambda strip: (head("k", strip), head("v", strip)), x))
        return ops.each(attended, _drained(x))

    def _upsample(self, name: str, window: _Window) -> Array:
        def doubled(x: Array) -> Array:
            rows, columns = (np.arange(2 * size, dtype=np.int32) // 2 for size in x.shape[:2])
            rows = rows[len(window.above) : len(rows) - len(window.below)]
            return x[self._ops.array(rows)[:, None], self._ops.array(columns)]

        return self._convolve(name, doubled, window)

    def _activated(self, norm: str, name: str, x: Strips) -> Callable[[_Window], Array]:
        """Return a function that applies a norm, SiLU and a convolution to any window of x."""
        normalize = self._norm(norm, x)
        return partial(self._convolve, name, lambda rows: self._ops.silu(normalize(rows)))

    def _norm(self, name: str, x: Strips) -> Layer:
        """Return GroupNorm with x's statistics, summed by rows so no bit depends on the strips."""
        ops = self._ops
        moments = ops.each(lambda strip: (strip.mean(axis=1), strip.var(axis=1)), x)
        means, variances = (
            ops.floats(ops.join(parts)).astype(np.float64).T.reshape(_GROUPS, -1)
            for parts in zip(*moments, strict=True)
        )
        gain, bias = (self._vectors[f"{name}.{n}"].reshape(_GROUPS, -1) for n in ("weight", "bias"))
        scales = gain / np.sqrt(variances.mean(axis=1) + means.var(axis=1) + _EPSILON)[:, None]
        shifts = bias - means.mean(axis=1, keepdims=True) * scales
        scale, shift = (ops.array(values.astype(np.float32).ravel()) for values in (scales, shifts))
        return lambda rows: rows * scale + shift

    def _convolve(self, name: str, prepare: Layer, window: _Window) -> Array:
        rows = prepare(self._ops.join([*window.above, window.strip, *window.below]))
        padding = 1 - len(window.above), 1 - len(window.below)
        return self._ops.convolve(rows, self._weights[name], padding) + self._bias(name)

    def _linear(self, name: str, x: Array) -> Array:
        result = self._ops.linear(x.reshape(-1, x.shape[-1]), self._weights[name])
        return (result + self._bias(name)).reshape(*x.shape[:-1], -1)

    def _bias(self, name: str) -> Array:
        return self._ops.array(self._vectors[f"{name}.bias"])
