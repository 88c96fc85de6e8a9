"""A tiny image model of random weights, for trying things with no download. It draws noise."""

import math
import zlib
from functools import partial

import numpy as np

from bonsai_mlx.formats.affine import AffineMatrix, Shapes, StoredMatrix
from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.formats.synthetic import random_matrix
from bonsai_mlx.image import encoder
from bonsai_mlx.image.decoder import VaeConfig
from bonsai_mlx.image.pack import ConfigT, ImagePack, Part
from bonsai_mlx.models.flux2 import Flux2Config
from bonsai_mlx.models.loading.opening import open_checkpoint
from bonsai_mlx.models.qwen3 import Qwen3Config
from bonsai_mlx.text.tokenizer import Tokenizer


def demo_pack() -> ImagePack:
    """Make the demo pack. Its encoder borrows the demo language model's shape and tokenizer."""
    language = open_checkpoint("demo")
    assert isinstance(language.config, Qwen3Config)
    text = encoder.encoder_config(language.config, language.config.vocabulary)
    transformer = Flux2Config(2, 1, 2, len(encoder.DEPTHS) * text.hidden)
    decoder = VaeConfig((32, 32, 64, 64))
    return ImagePack(
        "demo",
        Tokenizer(language.vocabulary, text.vocabulary),
        _part(text, encoder.shapes(text)),
        _part(transformer, transformer.shapes()),
        _part(decoder, decoder.shapes()),
    )


def _part(config: ConfigT, shapes: Shapes) -> Part[ConfigT]:
    return Part(config, partial(_random_tensor, shapes), 4 * sum(map(math.prod, shapes.values())))


def _random_tensor(shapes: Shapes, name: str) -> StoredMatrix:
    rng, (rows, *rest) = np.random.default_rng(zlib.crc32(name.encode())), shapes[name]
    if not rest:
        value = 0 if name.endswith(("bias", "mean")) else 1
        return Matrix.dense(np.full((1, rows), value, np.float32))
    if "layers" not in name and "transformer_blocks" not in name:
        values = random_matrix(QuantType.F32, rows, math.prod(rest), rng).data
        return Matrix.dense(values.reshape(-1, rest[-1]))
    matrix = random_matrix(QuantType.TERNARY, rows, rest[0], rng)
    scales = matrix.scales.astype(np.float32)
    return AffineMatrix(2, matrix.data.reshape(rows, -1), scales, -scales)
