"""Finds and opens a model's vision tower."""

from pathlib import Path

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import tower_names
from bonsai_mlx.formats.safetensors.container import weight_files
from bonsai_mlx.hub.address import address_of
from bonsai_mlx.hub.sources import Source, on_disk
from bonsai_mlx.models.loading import vision_formats
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.loading.opening import check_supported
from bonsai_mlx.models.loading.vision_checkpoint import VisionCheckpoint
from bonsai_mlx.models.qwen35 import Qwen35Config

IMAGE_PAD = "<|image_pad|>"


def open_vision(model: Source, checkpoint: Checkpoint, mmproj: Source | None) -> VisionCheckpoint:
    """Open `mmproj`, or else the model's own tower. Raises ModelError if there is none."""
    if not takes_images(checkpoint):
        raise ModelError(
            f"{checkpoint.name} cannot see images: it is a model for text only. "
            "Use a model with a vision tower, such as bonsai2-2b."
        )
    if mmproj is not None:
        return _fitted(_named_tower(mmproj, checkpoint), checkpoint)
    if tower := own_tower(model, checkpoint, download=True):
        return tower
    raise ModelError(
        f"{checkpoint.name} cannot see images, because no vision tower came with it. "
        "Name the model's mmproj file with --mmproj."
    )


def takes_images(checkpoint: Checkpoint) -> bool:
    """Whether the model could use a tower: it needs M-RoPE, and a token to stand for an image."""
    return isinstance(checkpoint.config, Qwen35Config) and IMAGE_PAD in checkpoint.vocabulary.tokens


def own_tower(model: Source, checkpoint: Checkpoint, *, download: bool) -> VisionCheckpoint | None:
    """Open the tower in the model's folder, beside its GGUF or in its repo, if there is one."""
    if not takes_images(checkpoint):
        return None
    tower = None
    if checkpoint.path.is_dir():
        tower = vision_formats.from_folder(checkpoint.path)
    elif checkpoint.local and checkpoint.local.mmproj:
        tower = vision_formats.from_mmproj(checkpoint.local.mmproj)
    elif checkpoint.shards and (path := _own_mmproj(model, checkpoint.shards[0], download)):
        tower = vision_formats.from_mmproj(path)
    return tower and _fitted(tower, checkpoint)


def _own_mmproj(model: Source, gguf: Path, download: bool) -> Path | None:
    if address := address_of(model):
        from bonsai_mlx.hub import towers  # huggingface_hub is slow to import.

        if place := towers.Place.of(address.repo, gguf):
            return towers.fetch_own(place) if download else towers.find_own(place)
    name = tower_names.pair(gguf.name, _names_in(gguf.parent), gguf.parent)
    return gguf.with_name(name) if name else None


def _named_tower(mmproj: Source, checkpoint: Checkpoint) -> VisionCheckpoint:
    """Open what a user types after --mmproj."""
    if not (path := on_disk(mmproj)):
        if not (address := address_of(mmproj)):
            raise ModelError(f"There is no vision tower at {mmproj}.")
        from bonsai_mlx.hub import towers

        path = towers.fetch_named(address, checkpoint.name, check_supported)
    if path.suffix == ".safetensors":
        path = path.parent
    if not path.is_dir():
        return vision_formats.from_mmproj(path)
    if weight_files(path) and (tower := vision_formats.from_folder(path)):
        return tower
    if name := tower_names.choose(checkpoint.name, _names_in(path), path):
        return vision_formats.from_mmproj(path / name)
    raise ModelError(f"{path} holds no vision tower. Give --mmproj the model's mmproj file.")


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*")]


def _fitted(tower: VisionCheckpoint, checkpoint: Checkpoint) -> VisionCheckpoint:
    if tower.config.output != checkpoint.config.hidden:
        raise ModelError(
            f"{tower.path} is another model's vision tower: it gives rows of "
            f"{tower.config.output:,} values, and {checkpoint.name} takes "
            f"{checkpoint.config.hidden:,}. Name the model's own with --mmproj."
        )
    return tower
