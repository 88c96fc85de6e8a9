"""Hands a checkpoint's tensors to a backend, and on request hashes them as they pass."""

import hashlib
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.protocol import AnyBackend
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Matrix
from bonsai_mlx.formats.quantize import detect_low_bit
from bonsai_mlx.models.config import Config
from bonsai_mlx.models.loading.checkpoint import Checkpoint


class Identity:
    """A hash of all that decides a model's logits, whatever container or layout it came in.

    Prompt caches are filed under this hash, so it must not change between releases.
    """

    def __init__(self, config: Config) -> None:
        rope, self._parts = config.make_rope(), dict[str, bytes]()
        sizes = config.heads, config.kv_heads, config.head_dim, config.state.kv_layers
        numbers = struct.pack("<4I2f", *sizes, config.norm_epsilon, rope.magnitude)
        self._parts[config.architecture] = numbers + rope.frequencies.tobytes()

    def add(self, name: str, matrix: Matrix, rotation: Hadamard | None = None) -> None:
        codes, scales = hashlib.sha256(matrix.qtype.label.encode()), hashlib.sha256()
        for chunk in matrix.chunks():
            codes.update(chunk.data.tobytes())
            scales.update(chunk.scales.tobytes())
        if rotation:
            scales.update((rotation.signs * np.float32(rotation.block)).tobytes())
        self._parts[name] = codes.digest() + scales.digest()

    def digest(self) -> bytes:
        named = (name.encode() + part for name, part in sorted(self._parts.items()))
        return hashlib.sha256(b"".join(named)).digest()


@dataclass
class BackendLoader:
    """Reads a checkpoint's tensors into a backend, for an architecture to build its layers."""

    checkpoint: Checkpoint
    backend: AnyBackend
    identity: Identity | None = None

    def matrix(self, *names: str) -> Any:
        """Load one matrix, or several that multiply the same input, joined by rows."""
        rotations = {self.checkpoint.rotations.get(name) for name in names}
        if len(rotations) > 1:
            raise ModelError(
                f"{self.checkpoint.path}: {' and '.join(names)} are rotated in different ways, "
                "which is not supported."
            )
        return self.backend.matrix([self._packed(name) for name in names], rotations.pop())

    def rows(self, name: str, indexes: NDArray[np.intp]) -> Any:
        """Load some rows of a matrix as a matrix of their own."""
        rotation = self.checkpoint.rotations.get(name)
        return self.backend.matrix([self._packed(name)[indexes]], rotation)

    def halves(self, name: str) -> tuple[Any, Any]:
        """Load the left and the right half of a matrix's columns as two matrices."""
        whole = self._packed(name)
        if name in self.checkpoint.rotations or whole.data.shape[1] % 2:
            raise ModelError(
                f"{self.checkpoint.path}: {name} cannot be cut in two as it is stored."
            )
        parts = zip(np.hsplit(whole.data, 2), np.hsplit(whole.scales, 2), strict=True)
        left, right = (self.backend.matrix([Matrix(whole.qtype, *part)]) for part in parts)
        return left, right

    def vector(self, name: str) -> Any:
        return self.constant(self.floats(name))

    def floats(self, name: str) -> Floats:
        values = self.checkpoint.vector(name)
        if self.identity:
            self.identity.add(name, Matrix.dense(values[None]))
        return values

    def constant(self, values: Floats) -> Any:
        return self.backend.vector(values)

    def _packed(self, name: str) -> Matrix:
        """Read a matrix, packing floats that are really 1-bit or ternary."""
        stored = self.checkpoint.matrix(name)
        matrix = found.matrix if (found := detect_low_bit(stored)) else stored
        if self.identity:
            self.identity.add(name, matrix, self.checkpoint.rotations.get(name))
        return matrix
