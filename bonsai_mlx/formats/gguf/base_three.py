"""PTQ1_0's codes: 128 ternary weights in 26 bytes, each byte a fraction in base three.

The bytes form three runs. A run gives the first digit of all its bytes, then the second, and so on.
"""

import numpy as np

from bonsai_mlx.base.arrays import Bytes

CODE_BYTES = 26
_RUNS = ((16, 5), (8, 5), (2, 4))  # Bytes, and digits in each.


def to_two_bits(blocks: Bytes, codes: Bytes) -> None:
    """Repack whole blocks, [count, 28], into the 2-bit `codes` of a ternary Matrix, [count, 32]."""
    try:
        from bonsai_mlx.formats.gguf import _base_three
    except ImportError:  # The package was installed with no C compiler.
        _to_two_bits_in_numpy(blocks, codes)
    else:
        _base_three.to_two_bits(blocks, codes)


def _to_two_bits_in_numpy(blocks: Bytes, codes: Bytes) -> None:
    """The same repacking, four times as slow.

    A byte's first digit is how many of 85 and 170 it exceeds, and multiplying the byte by 3 brings
    up the next digit. Four neighbouring bytes hold four neighbouring weights, so each of a block's
    seven words gives one byte of codes for each digit. NumPy is quick only on long, aligned runs,
    so the blocks lie along the last axis, and nothing large is allocated in the loop.
    """
    planes, words, scratch = np.empty((3, 7, len(blocks)), "<u4")
    planes[...] = blocks.view("<u4").T
    fractions, digits, twos = (array.view(np.uint8) for array in (planes, words, scratch))
    first, second = codes.view("<u4"), codes.view("<u2")[:, 10:]
    last = np.zeros(len(blocks), np.uint32)
    for place in range(5):
        np.greater(fractions, 85, out=digits.view(bool))
        np.greater(fractions, 170, out=twos.view(bool))
        digits += twos
        words *= 0x01041040  # The top byte gets the low two bits of all four.
        words >>= 24
        first[:, place] = words[0] | words[1] << 8 | words[2] << 16 | words[3] << 24
        second[:, place] = words[4] | words[5] << 8
        last |= (words[6] & 15) << 4 * place  # Half of this word is the scale.
        fractions *= 3
    second[:, 5] = last


def from_digits(digits: Bytes) -> Bytes:
    """Encode digits of 0, 1 and 2, [count, 128], as bytes, [count, 26]."""
    runs, start = [], 0
    for width, count in _RUNS:
        number = np.zeros((len(digits), width), np.uint16)
        for place in range(count):
            number += digits[:, start : start + width] * np.uint8(3 ** (4 - place))
            start += width
        runs.append((number * 256 + 242) // 243)  # Rounded up, so that reading may truncate.
    return np.hstack(runs).astype(np.uint8)
