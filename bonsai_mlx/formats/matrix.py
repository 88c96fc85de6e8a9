"""A weight matrix in memory, in one layout for each quant type, and a tensor still in a file."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.base.arrays import Bytes, Floats

_CHUNK_WEIGHTS = 1 << 19  # Small enough for NumPy's temporaries to stay in cache.


class QuantType(Enum):
    """How weights are held. Each value is (label, weights that share a scale, bits per weight).

    A *dense* type holds floats. A *packed* type holds small integers, with a float16 scale for each
    group of them. The *low-bit* types are the 1-bit and the ternary.
    """

    BINARY = ("1-bit", 128, 1)  # Lowest bit first; clear is -1 and set is +1.
    TERNARY = ("ternary", 128, 2)  # Lowest pair first; 0, 1, 2 are -1, 0, +1.
    INT4 = ("Q4_0", 32, 4)  # Low nibbles are weights 0-15 and high ones 16-31, plus 8.
    INT8 = ("Q8_0", 32, 8)
    F16 = ("F16", 1, 16)
    BF16 = ("BF16", 1, 16)  # Held as uint16, since NumPy has no such type.
    F32 = ("F32", 1, 32)

    def __init__(self, label: str, group: int, bits: int) -> None:
        self.label, self.group, self.bits = label, group, bits
        self.dense = group == 1
        self.low_bit = bits <= 2

    def size(self, weights: int) -> int:
        """Bytes that this many weights take, with their scales."""
        return weights * self.bits // 8 + (0 if self.dense else weights // self.group * 2)


DTYPES = {QuantType.F16: np.float16, QuantType.BF16: np.uint16, QuantType.F32: np.float32}


class Rounding(NamedTuple):
    """What rounding cost a matrix, as two sums of squares: of the changes, and of the weights."""

    change: float = 0
    total: float = 0

    @classmethod
    def between(cls, original: "Matrix", rounded: "Matrix") -> "Rounding":
        change = total = 0.0
        for a, b in zip(original.chunks(), rounded.chunks(), strict=True):
            weights = a.floats().astype(np.float64)
            change += np.square(weights - b.floats()).sum()
            total += np.square(weights).sum()
        return cls(float(change), float(total))

    @property
    def error(self) -> float:
        """Root-mean-square difference, as a share of the original's root mean square."""
        return math.sqrt(self.change / self.total) if self.total else 0.0


_EXACT = Rounding()


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight matrix, dense or packed.

    Dense `data` is [rows, columns]. Packed `data` is bytes, [rows, groups, bytes per group]. Both
    `data` and `scales` may be strided views of a mapped file.
    """

    qtype: QuantType
    data: NDArray[Any]
    scales: NDArray[np.float16]  # [rows, groups]; no groups if dense
    rounding: Rounding = _EXACT  # Against the file. A slice keeps the whole matrix's figures.

    @classmethod
    def dense(cls, values: NDArray[Any]) -> "Matrix":
        qtype = next(qtype for qtype, dtype in DTYPES.items() if values.dtype == dtype)
        return cls(qtype, values, np.empty((len(values), 0), np.float16))

    @classmethod
    def pack(
        cls, qtype: QuantType, integers: NDArray[np.int8], scales: NDArray[np.float16]
    ) -> "Matrix":
        """Pack integer weights, [rows, columns]. This is the inverse of `integers`."""
        groups = np.ascontiguousarray(integers).reshape(len(integers), -1, qtype.group)
        data: NDArray[Any]
        match qtype:
            case QuantType.BINARY:
                data = np.packbits(groups > 0, axis=-1, bitorder="little")
            case QuantType.TERNARY:
                # The product gathers the low two bits of four bytes into the top byte.
                data = ((groups + 1).view(np.uint32) * 0x01041040 >> 24).astype(np.uint8)
            case QuantType.INT4:
                nibbles = (groups + 8).view(np.uint8)
                data = nibbles[..., :16] | nibbles[..., 16:] << 4
            case _:
                data = groups.view(np.uint8)
        return cls(qtype, data, scales)

    @property
    def rows(self) -> int:
        return len(self.data)

    @property
    def columns(self) -> int:
        return int(self.data.shape[1]) * self.qtype.group

    def __getitem__(self, rows: slice | Sequence[int] | NDArray[Any]) -> "Matrix":
        return Matrix(self.qtype, self.data[rows], self.scales[rows], self.rounding)

    def reordered(self, axis: int, order: NDArray[np.intp]) -> "Matrix":
        """Cut rows (axis 0) or columns (1) into equal runs, and make run `order[i]` the i-th."""

        def moved(array: NDArray[Any]) -> NDArray[Any]:
            before, length, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
            runs = array.reshape(*before, len(order), length // len(order), *after)
            permuted = runs[:, order] if axis else runs[order]
            return np.ascontiguousarray(permuted).reshape(array.shape)

        if self.qtype.dense:
            return replace(self, data=moved(self.data))
        groups = self.data.view(f"V{self.data.shape[-1]}")  # Quicker to move as single items.
        return replace(self, data=moved(groups).view(np.uint8), scales=moved(self.scales))

    def chunks(self) -> Iterator["Matrix"]:
        """Yield a few rows at a time, so that a pass over a large matrix needs little memory."""
        return (self[rows] for rows in row_chunks(self.rows, self.columns))

    def copy(self) -> "Matrix":
        """Return the same matrix in memory of its own, which no change to a file can reach."""
        return Matrix(self.qtype, self.data.copy(), self.scales.copy(), self.rounding)

    def is_finite(self) -> bool:
        """Whether no weight is infinity or NaN, which have all their exponent bits set."""
        exponent = {QuantType.F32: 0x7F80_0000, QuantType.BF16: 0x7F80}.get(self.qtype, 0x7C00)
        parts = (chunk.data for chunk in self.chunks()) if self.qtype.dense else [self.scales]
        return all((part.view(f"u{part.itemsize}") & exponent).max() < exponent for part in parts)

    def integers(self) -> NDArray[np.int8]:
        """Return a packed matrix's weights before scaling, [rows, columns]."""
        match self.qtype:
            case QuantType.BINARY:
                values = unpack_codes(self.data, 1) * 2 - 1
            case QuantType.TERNARY:
                values = unpack_codes(self.data, 2) - 1
            case QuantType.INT4:
                values = np.concatenate([self.data & 15, self.data >> 4], axis=-1).view(np.int8) - 8
            case _:
                values = self.data.view(np.int8)
        return values.reshape(self.rows, self.columns)

    def floats(self) -> Floats:
        """Return the exact weights, [rows, columns]."""
        if self.qtype is QuantType.BF16:
            return (self.data.astype(np.uint32) << 16).view(np.float32)
        if self.qtype.dense:
            return self.data.astype(np.float32)
        return self.integers() * self.scales.astype(np.float32).repeat(self.qtype.group, axis=1)

    def widened(self, qtype: QuantType) -> "Matrix":
        """Return the same weights in a wider quant type, which must be able to hold them all."""
        if qtype is self.qtype:
            return self
        if qtype is QuantType.F32:
            return Matrix.dense(self.floats())
        repeats = self.qtype.group // qtype.group
        return stack(
            [Matrix.pack(qtype, c.integers(), c.scales.repeat(repeats, 1)) for c in self.chunks()]
        )


@dataclass(frozen=True)
class Tensor:
    """A tensor in a file. `read` gives a matrix whose columns are the last axis.

    So a vector has one row. `qtype` is what the header suggests, and the values that are read may
    call for another.
    """

    shape: tuple[int, ...]
    qtype: QuantType
    layout: str  # What the file's format calls this way of storing weights.
    read: Callable[[], Matrix]
    approximated: bool = False  # Whether `read` may have to round the values to one of our types.
    stored_size: int | None = None  # Bytes in the file, where `qtype` does not tell.

    @property
    def weights(self) -> int:
        return math.prod(self.shape)


def row_chunks(rows: int, columns: int) -> Iterator[slice]:
    """Cut a matrix's rows into slices of about `_CHUNK_WEIGHTS` weights."""
    step = max(1, _CHUNK_WEIGHTS // columns)
    return (slice(start, start + step) for start in range(0, rows, step))


def unpack_codes(data: Bytes, bits: int) -> NDArray[np.int8]:
    """Split the bytes of the last axis into codes of 1, 2 or 4 bits, lowest first."""
    table = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) & (2**bits - 1)  # Each byte's codes.
    words = table.astype(np.int8).view(f"u{8 // bits}")[:, 0]
    return np.ascontiguousarray(words[data]).view(np.int8)


def has_code_three(data: Bytes) -> bool:
    """Whether any two-bit code is 3. The last axis must be a multiple of 8 adjacent bytes."""
    words = data.view(np.uint64)
    return bool(np.bitwise_or.reduce(words & (words >> 1), axis=None) & 0x5555_5555_5555_5555)


def common_qtype(matrices: Sequence[Matrix]) -> QuantType:
    """Return the narrowest quant type that holds all of these matrices exactly."""
    qtypes = {matrix.qtype for matrix in matrices}
    if len(qtypes) > 1 and any(qtype.dense for qtype in qtypes):
        return QuantType.F32
    return max(qtypes, key=lambda qtype: qtype.bits)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Join matrices by rows."""
    if len(matrices) == 1:
        return matrices[0]
    qtype = common_qtype(matrices)
    parts = [matrix.widened(qtype) for matrix in matrices]
    return Matrix(
        qtype,
        np.concatenate([p.data for p in parts]),
        np.concatenate([p.scales for p in parts]),
        Rounding(sum(m.rounding.change for m in matrices), sum(m.rounding.total for m in matrices)),
    )
