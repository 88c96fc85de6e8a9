"""MLX's packed matrices: X.weight holds the codes, beside X.scales and X.biases."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.affine import AffineMatrix
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Matrix, QuantType, Tensor, has_code_three
from bonsai_mlx.formats.quantize import requantize
from bonsai_mlx.formats.safetensors.container import StoredTensor

_PREFIXES = re.compile(r"^((language_)?model\.)+")


def unprefixed(name: str) -> str:
    """A module's name, without the prefixes in which MLX and Hugging Face differ."""
    return _PREFIXES.sub("", name).removesuffix(".weight")


@dataclass(frozen=True)
class MlxMatrix:
    """The three stored tensors of one packed matrix."""

    bits: int
    group: int
    shape: tuple[int, int]
    words: StoredTensor
    sides: list[StoredTensor]  # The scales and the biases.

    @classmethod
    def of(
        cls, module: str, entries: Mapping[str, StoredTensor], packing: Fields, known_as: str = ""
    ) -> Self:
        """Find and check a module's tensors.

        `packing` is what MLX saves as "quantization", and `known_as` is the module's name there.
        """
        if not packing.values:
            raise ModelError(f"{packing.source} does not say how {module} is packed.")
        # What a module's own settings leave out is MLX's default, and not the general setting.
        key = unprefixed(known_as or module)
        if isinstance(packing.values.get(key), dict):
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

    def read(self) -> AffineMatrix:
        scales, biases = (Matrix.dense(side.read()).floats() for side in self.sides)
        return AffineMatrix(self.bits, self.words.read().view(np.uint8), scales, biases)

    def tensor(self) -> Tensor:
        """The matrix in one of our quant types: exact if it is 1-bit or ternary, and else Q8_0."""
        qtype = {1: QuantType.BINARY, 2: QuantType.TERNARY}.get(self.bits, QuantType.INT8)

        def read() -> Matrix:
            affine = self.read()
            if qtype.low_bit and (view := _view_as(qtype, affine)):
                return view
            return requantize(affine.rows, affine.columns, lambda rows: affine[rows].floats())

        layout = f"MLX {self.bits}-bit"
        return Tensor(self.shape, qtype, layout, read, approximated=True, stored_size=self.size)


def _view_as(qtype: QuantType, affine: AffineMatrix) -> Matrix | None:
    """View the codes without a copy, if they already have the bytes of a low-bit quant type."""
    with np.errstate(all="ignore"):
        d = (-affine.biases).astype(np.float16)
        step = d * np.float32(2 if qtype is QuantType.BINARY else 1)  # Between two codes' weights.
    symmetric = np.array_equal(affine.biases, -d) and np.array_equal(affine.scales, step)
    if affine.group != qtype.group or not symmetric:
        return None
    matrix = Matrix(qtype, affine.codes.reshape(*d.shape, -1), d)
    if qtype is QuantType.TERNARY and any(has_code_three(chunk.data) for chunk in matrix.chunks()):
        return None
    return matrix
