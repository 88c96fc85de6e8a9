"""Finds and opens a model's vision tower."""

from pathlib import Path

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.matrix import Matrix
from bonsai_mlx.hub.sources import Source
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.vision_config import VisionConfig


class VisionCheckpoint:
    """An opened vision tower, whose tensors have an mmproj's names and have not yet been read."""

    path: Path
    config: VisionConfig
    size: int  # About how many bytes the weights will take.

    def read(self, name: str) -> Matrix:
        raise NotImplementedError

    def digest(self) -> bytes:
        """A hash of all that decides the tower's rows."""
        raise NotImplementedError


def open_vision(model: Source, checkpoint: Checkpoint, mmproj: Source | None) -> VisionCheckpoint:
    """Open `mmproj`, or else the model's own tower. Raises ModelError if there is none."""
    raise ModelError(f"{checkpoint.name} has no vision tower.")
