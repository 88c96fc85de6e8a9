"""PTQ1_0's codes: 128 ternary weights in 26 bytes, each byte a fraction in base three.

The bytes form three runs. A run gives the first digit of all its bytes, then the second, and so on.
"""

import numpy as np

from bonsai_mlx.formats.matrix import Bytes

CODE_BYTES = 26
_RUNS = ((16, 5), (8, 5), (2, 4))  # Bytes, and digits in each.


def to_two_bits(blocks: Bytes) -> Bytes:
    """From whole blocks [count, 28] to the codes of a ternary Matrix, [count, 32].

    Four neighbouring bytes hold four neighbouring weights, so each word of a block gives one byte
    for each digit. Blocks lie along the last axis, since NumPy is quick only on long runs.
    """
    words = blocks.view("<u4").T.copy()
    fractions, codes = words.view(np.uint8), np.empty((5, *words.shape), np.uint8)
    for digit in codes:
        thirds = (fractions > 85).view(np.uint8)
        thirds += (fractions > 170).view(np.uint8)
        gathered = thirds.view("<u4")
        gathered *= 0x01041040  # The top byte gets the low two bits of all four.
        gathered >>= 24
        digit[...] = gathered
        fractions *= 3
    last = codes[:4, 6] & 15  # The rest of that word is the scale.
    runs = [
        codes[:, :4].reshape(20, -1),
        codes[:, 4:6].reshape(10, -1),
        last[::2] | last[1::2] << 4,
    ]
    return np.concatenate(runs).T


def from_digits(digits: Bytes) -> Bytes:
    """From [count, 128] of 0, 1 and 2 to [count, 26]."""
    runs, start = [], 0
    for width, count in _RUNS:
        number = np.zeros((len(digits), width), np.uint16)
        for place in range(count):
            number += digits[:, start : start + width] * np.uint8(3 ** (4 - place))
            start += width
        runs.append((number * 256 + 242) // 243)  # Rounded up, so that reading may truncate.
    return np.hstack(runs).astype(np.uint8)
