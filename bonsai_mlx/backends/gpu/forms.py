"""The forms that activations take on their way into a product. See groups.metal."""

from enum import IntEnum

import numpy as np

from bonsai_mlx.backends import arithmetic
from bonsai_mlx.formats.matrix import Floats


class ActivationFormat(IntEnum):
    FLOATS = 0
    HALVES = 1
    PLANES = 2
    BYTES_FOR_BITS = 3
    BYTES_FOR_NIBBLES = 4
    BYTES = 5

    @property
    def words(self) -> int:
        """The 32-bit words in a group. Whatever they hold, they travel as floats."""
        return {ActivationFormat.FLOATS: 32, ActivationFormat.HALVES: 18}.get(self, 10)

    def encode(self, x: Floats) -> Floats:
        """Return [tokens, groups, words], as a kernel must write it."""
        if self is ActivationFormat.FLOATS:
            return x.reshape(len(x), -1, arithmetic.GROUP)
        rounded, scales = arithmetic.quantize(x)
        values = rounded.astype(np.int8)  # Which has no -0.
        if self is ActivationFormat.HALVES:
            codes = values.astype(np.float16).view(np.float32)
        elif self is ActivationFormat.PLANES:
            bits = values[..., None, :] >> np.arange(8)[:, None] & 1
            codes = np.packbits(bits, axis=-1, bitorder="little").view(np.float32)[..., 0]
        else:
            each = {
                ActivationFormat.BYTES_FOR_BITS: 8,
                ActivationFormat.BYTES_FOR_NIBBLES: 2,
                ActivationFormat.BYTES: 1,
            }[self]
            fours = values.reshape(-1, 4, each).swapaxes(1, 2)
            codes = np.ascontiguousarray(fours).view(np.float32).reshape(*scales.shape, 8)
        sums = values.sum(axis=-1).astype(np.int32).view(np.float32)
        return np.concatenate([codes, scales[..., None], sums[..., None]], axis=-1)
