"""MLX's packed matrices: X.weight holds the codes, beside X.scales and X.biases."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Matrix, QuantType, has_code_three
from bonsai_mlx.formats.packed import Packed
from bonsai_mlx.formats.quantize import nearest
from bonsai_mlx.formats.safetensors.container import StoredTensor
from bonsai_mlx.formats.tensor import Tensor

_PREFIXES = re.compile(r"^((language_)?model\.)+")


def unprefixed(name: str) -> str:
    """A module's name, without what MLX and Hugging Face put before it, each in its own way."""
    return _PREFIXES.sub("", name).removesuffix(".weight")


@dataclass(frozen=True)
class PackedEntry:
    """The three entries of one matrix."""

    bits: int
    group: int
    shape: tuple[int, int]
    words: StoredTensor
    sides: list[StoredTensor]  # The scales and the biases.

    @classmethod
    def of(
        cls, module: str, entries: Mapping[str, StoredTensor], packing: Fields, known_as: str = ""
    ) -> Self:
        """`packing` is what MLX saves as "quantization". `known_as` is the module's name there."""
        if not packing.values:
            raise ModelError(f"{packing.source} does not say how {module} is packed.")
        # What a module's own settings leave out is MLX's default, and not the general setting.
        if isinstance(packing.values.get(key := unprefixed(known_as or module)), dict):
            packing = packing.section(key)
        bits, group = packing.get("bits", int, 4), packing.get("group_size", int, 64)
        mode = packing.get("mode", str, "affine")
        if mode != "affine" or bits not in (1, 2, 3, 4, 5, 6, 8):
            raise ModelError(
                f"{packing.source.parent}: {module} is MLX {bits}-bit {mode}, which is not "
                "supported. Use an affine pack, or the original checkpoint with --quant q4_0 "
                "or q8_0."
            )

        words = entries[f"{module}.weight"]
        shape = (words.shape[0], words.shape[-1] * 32 // bits)
        sides = [e for name in ("scales", "biases") if (e := entries.get(f"{module}.{name}"))]
        covered = [(s.shape[0], s.shape[-1] * group) for s in sides if s.dtype != "U32"]
        whole = words.shape[-1] * 32 % bits == 0 and all(len(e.shape) == 2 for e in (words, *sides))
        if not whole or covered != [shape, shape]:
            raise ModelError(
                f"{words.path} is damaged: the scales or biases of {module} do not fit it."
            )
        return cls(bits, group, shape, words, sides)

    @property
    def path(self) -> Path:
        return self.words.path

    @property
    def size(self) -> int:
        return sum(entry.size for entry in (self.words, *self.sides))

    def read(self) -> Packed:
        scales, biases = (Matrix.dense(side.read()).floats() for side in self.sides)
        return Packed(self.bits, self.words.read().view(np.uint8), scales, biases)

    def tensor(self) -> Tensor:
        shape, layout = self.shape, f"MLX {self.bits}-bit"
        if self.bits > 2:
            rounded, size = lambda: _rounded(self.read()), self.size
            return Tensor(
                shape, QuantType.INT8, layout, rounded, approximated=True, stored_size=size
            )
        qtype = QuantType.BINARY if self.bits == 1 else QuantType.TERNARY
        return Tensor(shape, qtype, layout, lambda: _low_bit(self.read(), qtype))


def _low_bit(packed: Packed, qtype: QuantType) -> Matrix:
    with np.errstate(all="ignore"):
        d = (-packed.biases).astype(np.float16)
        step = d * np.float32(2 if qtype is QuantType.BINARY else 1)  # Between two codes' weights.
    symmetric = np.array_equal(packed.biases, -d) and np.array_equal(packed.scales, step)
    if packed.group == qtype.group and symmetric:  # The bytes are then a GGUF's own.
        matrix = Matrix(qtype, packed.codes.reshape(*d.shape, -1), d)
        if qtype is QuantType.BINARY or not any(
            has_code_three(chunk.data) for chunk in matrix.chunks()
        ):
            return matrix
    return packed.unrounded()


def _rounded(packed: Packed) -> Matrix:
    return nearest(packed.rows, packed.columns, lambda rows: packed[rows].floats())
