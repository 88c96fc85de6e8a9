"""The formats of activations on their way into a matrix product. See groups.metal."""

from enum import IntEnum

import numpy as np

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.base.arrays import Floats


class ActivationFormat(IntEnum):
    """How a group of 32 activations is stored. The numbers are those of groups.metal."""

    FLOATS = 0
    HALVES = 1  # This and the rest hold int8 values, with each group's scale and sum.
    PLANES = 2  # Bit planes, for popcount.
    BYTES_FOR_BITS = 3  # The three BYTES are each ordered to meet one width of weight.
    BYTES_FOR_NIBBLES = 4
    BYTES = 5

    @property
    def words(self) -> int:
        """The 32-bit words in a group. Whatever they hold, they travel as floats."""
        return {ActivationFormat.FLOATS: 32, ActivationFormat.HALVES: 18}.get(self, 10)

    def encode(self, x: Floats) -> Floats:
        """Return x in this format, [tokens, groups, words], exactly as a kernel must write it."""
        if self is ActivationFormat.FLOATS:
            return x.reshape(len(x), -1, arithmetic.GROUP)
        rounded, scales = arithmetic.quantize(x)
        values = rounded.astype(np.int8)  # An integer has no -0.
        if self is ActivationFormat.HALVES:
            codes = values.astype(np.float16).view(np.float32)
        elif self is ActivationFormat.PLANES:
            bits = values[..., None, :] >> np.arange(8)[:, None] & 1
            codes = np.packbits(bits, axis=-1, bitorder="little").view(np.float32)[..., 0]
        else:
            each = (8, 2, 1)[self - ActivationFormat.BYTES_FOR_BITS]  # Weights in a byte.
            fours = values.reshape(-1, 4, each).swapaxes(1, 2)
            codes = np.ascontiguousarray(fours).view(np.float32).reshape(*scales.shape, 8)
        sums = values.sum(axis=-1).astype(np.int32).view(np.float32)
        return np.concatenate([codes, scales[..., None], sums[..., None]], axis=-1)
