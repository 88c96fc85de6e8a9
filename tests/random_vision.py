"""A small vision tower with random weights, as awkward as the 27B's."""

from types import SimpleNamespace

import numpy as np

from bonsai_mlx.engine.scoring import _Scoring
from bonsai_mlx.engine.vision.placement import place
from bonsai_mlx.engine.vision.reader import ImageReader
from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.formats.quantize import round_to
from bonsai_mlx.models.vision_config import VisionConfig
from bonsai_mlx.models.vision_tower import VisionTower

# Heads of 72, and a feed-forward width that 32 does not divide.
CONFIG = VisionConfig(blocks=2, width=288, feed_forward=80, heads=4, output=256, table_side=6)
PAD = 3  # The token that stands for an image in `image_logits`.


def random_tower(config=CONFIG, qtype=QuantType.INT8, seed=0):
    """Return the tower's tensors as matrices, by their names in an mmproj."""
    rng, width, inner = np.random.default_rng(seed), config.width, config.feed_forward
    block = {"attn_qkv": (3 * width, width), "attn_out": (width, width), "ln1": (width,)}
    block |= {"ffn_up": (inner, width), "ffn_down": (width, inner), "ln2": (width,)}
    modules = {f"v.blk.{n}.{k}": shape for n in range(config.blocks) for k, shape in block.items()}
    modules |= {"mm.0": (4 * width, 4 * width), "mm.2": (config.output, 4 * width)}
    modules |= {"v.post_ln": (width,), "v.patch_embd": (width, 3 * config.patch**2)}

    def normal(shape, mean, deviation):
        return Matrix.dense(np.atleast_2d(rng.normal(mean, deviation, shape).astype(np.float32)))

    def stored(matrix):
        if qtype is QuantType.F16 or matrix.columns % qtype.group:
            return Matrix.dense(matrix.data.astype(np.float16))
        if qtype is QuantType.BF16:
            return Matrix.dense((matrix.data.view(np.uint32) >> 16).astype(np.uint16))
        return matrix if qtype is QuantType.F32 else round_to(qtype, matrix)

    tensors = {"v.position_embd.weight": normal((config.table_side**2, width), 0, 0.25)}
    for module, shape in modules.items():
        tensors[f"{module}.bias"] = normal(shape[0], 0, 0.25)
        if len(shape) == 1:
            tensors[f"{module}.weight"] = normal(shape, 1, 0.25)
        elif module == "v.patch_embd":
            for frame in ("", ".1"):
                tensors[f"{module}.weight{frame}"] = normal(shape, 0, shape[1] ** -0.5)
        else:
            tensors[f"{module}.weight"] = stored(normal(shape, 0, shape[1] ** -0.5))
    return tensors


def random_pixels(rows, columns, seed=0):
    """Noise that fills a grid of tokens."""
    return np.random.default_rng(seed).integers(0, 256, (32 * rows, 32 * columns, 3), np.uint8)


def encoded(ops, tensors, pixels, config=CONFIG):
    """Run the tower to its end, and return its rows."""
    steps = VisionTower(config, tensors.__getitem__, ops).encode(pixels)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def image_logits(engine, tensors, prompt, files):
    """Return a prompt's ids with each PAD expanded for its image, and all their logits."""
    tower = SimpleNamespace(config=CONFIG, read=tensors.__getitem__, size=0)
    reader = ImageReader(lambda: tower, max_tokens=1024, hash_weights=False)
    ids, placed = place(prompt, [reader.read(file) for file in files], PAD)
    logits = np.empty((len(ids), len(engine.tokenizer)), np.float32)
    request = _Scoring(ids, logits.__setitem__, 0)
    request.set_images(placed)
    engine.core.complete(request)
    return ids, logits
