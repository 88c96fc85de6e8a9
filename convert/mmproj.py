"""Writes a vision tower as an mmproj GGUF, with the types that llama.cpp's converter gives it."""

from typing import BinaryIO

import numpy as np

from bonsai_mlx.convert.writer import GgufWriter
from bonsai_mlx.formats import quantize
from bonsai_mlx.formats.gguf import blocks
from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.models.loading.vision_checkpoint import VisionCheckpoint, tensor_specs
from bonsai_mlx.models.loading.vision_formats import mmproj_keys

LAYOUT = blocks.Q8_0  # Whatever the model's, since no tower is trained to bear fewer bits.


def write_mmproj(tower: VisionCheckpoint, file: BinaryIO, title: str) -> None:
    specs = list(tensor_specs(tower.config))
    keys = mmproj_keys(tower.config) | {
        "general.name": title,
        "general.file_type": LAYOUT.file_type,
        "general.quantization_version": 2,
    }
    writer = GgufWriter(file, keys, {spec.name: spec.shape for spec in specs})
    for spec in specs:
        matrix = _converted(tower.read(spec.name)) if spec.is_matrix else tower.read(spec.name)
        writer.add(spec.name, blocks.BY_QTYPE[matrix.qtype], matrix)
    writer.finish()


def _converted(matrix: Matrix) -> Matrix:
    """Return a matrix as Q8_0, or in floats if its rows do not divide into groups."""
    if not matrix.qtype.dense:
        return matrix.widened(LAYOUT.qtype)
    if matrix.columns % LAYOUT.group == 0:
        return quantize.round_to(LAYOUT.qtype, matrix)
    with np.errstate(over="ignore"):
        halves = Matrix.dense(matrix.floats().astype(np.float16))
    return halves if halves.is_finite() else matrix.widened(QuantType.F32)
