"""A vision tower from any source: its config, and named tensors read on demand."""

import hashlib
import logging
import struct
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.matrix import Matrix, QuantType, Tensor
from bonsai_mlx.models.loading.approximation import ApproximationTally
from bonsai_mlx.models.vision_config import MERGE, VisionConfig

log = logging.getLogger(__name__)

# The patch embedding has a kernel for each of a video's two frames. A folder stores them as one.
KERNELS = ("v.patch_embd.weight", "v.patch_embd.weight.1")
FOLDER_KERNELS = "patch_embed.proj.weight"


class VisionTensorSpec(NamedTuple):
    """One of a tower's tensors."""

    name: str  # In an mmproj.
    hugging_face: str  # In a folder, without the tower's prefix.
    shape: tuple[int, ...]  # In an mmproj.
    is_matrix: bool = False  # Whether it is multiplied in its stored type. The rest become float32.


def tensor_specs(config: VisionConfig) -> Iterator[VisionTensorSpec]:
    """List the tensors that a tower of these sizes has."""
    width, inner, merged = config.width, config.feed_forward, config.width * MERGE**2

    def module(name: str, hugging_face: str, *shape: int) -> Iterator[VisionTensorSpec]:
        yield VisionTensorSpec(f"{name}.weight", f"{hugging_face}.weight", shape, len(shape) == 2)
        yield VisionTensorSpec(f"{name}.bias", f"{hugging_face}.bias", shape[:1])

    for kernel in KERNELS:
        yield VisionTensorSpec(kernel, FOLDER_KERNELS, (width, 3, config.patch, config.patch))
    yield VisionTensorSpec("v.patch_embd.bias", "patch_embed.proj.bias", (width,))
    table = config.table_side**2, width
    yield VisionTensorSpec("v.position_embd.weight", "pos_embed.weight", table)
    for n in range(config.blocks):
        yield from module(f"v.blk.{n}.ln1", f"blocks.{n}.norm1", width)
        yield from module(f"v.blk.{n}.attn_qkv", f"blocks.{n}.attn.qkv", 3 * width, width)
        yield from module(f"v.blk.{n}.attn_out", f"blocks.{n}.attn.proj", width, width)
        yield from module(f"v.blk.{n}.ln2", f"blocks.{n}.norm2", width)
        yield from module(f"v.blk.{n}.ffn_up", f"blocks.{n}.mlp.linear_fc1", inner, width)
        yield from module(f"v.blk.{n}.ffn_down", f"blocks.{n}.mlp.linear_fc2", width, inner)
    yield from module("v.post_ln", "merger.norm", width)
    yield from module("mm.0", "merger.linear_fc1", merged, merged)
    yield from module("mm.2", "merger.linear_fc2", config.output, merged)


@dataclass(frozen=True, eq=False, repr=False)
class VisionCheckpoint:
    """An opened vision tower, whose tensors have an mmproj's names and have not yet been read."""

    path: Path
    config: VisionConfig
    tensors: Mapping[str, Tensor]

    @cached_property
    def size(self) -> int:
        """About how many bytes the weights will take."""
        return sum(
            (tensor.qtype if self._specs[name].is_matrix else QuantType.F32).size(tensor.weights)
            for name, tensor in self.tensors.items()
        )

    def read(self, name: str) -> Matrix:
        """Read a tensor, refusing infinity and NaN. A kernel has a row for each of its outputs.

        The result may be a view of the file, whose pages are released when the view is dropped.
        """
        matrix, spec = self.tensors[name].read(), self._specs[name]
        if not matrix.is_finite():
            raise ModelError(f"{self.path} is damaged: {name} holds infinity or NaN.")
        if cost := self._tally.add(name, matrix):
            log.warning("The vision tower in %s: %s.", self.path, cost)
        if spec.is_matrix:
            return matrix
        rows = spec.shape[0] if len(spec.shape) > 1 else 1
        return Matrix.dense(matrix.floats().reshape(rows, -1))

    def digest(self) -> bytes:
        """A hash of all that decides the tower's rows, whatever container the tower came in.

        All float types share one arithmetic, so only their values count. Prompt caches are filed
        under this hash, so it must not change between releases.
        """
        digest = hashlib.sha256(struct.pack("<7If", *astuple(self.config)))
        for name in sorted(self.tensors):
            matrix = self.read(name)
            values, scales = hashlib.sha256(), hashlib.sha256()
            for chunk in matrix.chunks():
                values.update((chunk.floats() if chunk.qtype.dense else chunk.data).tobytes())
                scales.update(chunk.scales.tobytes())
            qtype = QuantType.F32 if matrix.qtype.dense else matrix.qtype
            digest.update(f"{name} {qtype.label}".encode() + values.digest() + scales.digest())
        return digest.digest()

    @cached_property
    def _specs(self) -> dict[str, VisionTensorSpec]:
        return {spec.name: spec for spec in tensor_specs(self.config)}

    @cached_property
    def _tally(self) -> ApproximationTally:
        return ApproximationTally(self.tensors)
