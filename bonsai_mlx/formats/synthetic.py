"""Random weights of any quant type."""

import math

import numpy as np

from bonsai_mlx.formats.matrix import Matrix, QuantType
from bonsai_mlx.formats.quantize import round_to


def random_matrix(qtype: QuantType, rows: int, columns: int, rng: "np.random.Generator") -> Matrix:
    if not qtype.low_bit:
        values = (rng.normal(size=(rows, columns)) / math.sqrt(columns)).astype(np.float32)
        if qtype is QuantType.BF16:
            return Matrix.dense((values.view(np.uint32) >> 16).astype(np.uint16))
        dense = Matrix.dense(values if qtype is QuantType.F32 else values.astype(np.float16))
        return dense if qtype.dense else round_to(qtype, dense)
    groups = columns // qtype.group
    words = rng.integers(2**64, size=(rows, groups, 2 * qtype.bits), dtype=np.uint64)
    if qtype is QuantType.TERNARY:
        words &= ~((words & 0x5555_5555_5555_5555) << 1)  # Code 3 becomes code 1.
    scales = (rng.random((rows, groups), np.float32) + 0.5) / math.sqrt(columns)
    return Matrix(qtype, words.view(np.uint8), scales.astype(np.float16))
