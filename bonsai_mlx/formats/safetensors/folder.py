"""The tensors of a Hugging Face or MLX checkpoint folder."""

from collections.abc import Callable
from pathlib import Path

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Matrix, QuantType, Tensor
from bonsai_mlx.formats.names import unsplit_name
from bonsai_mlx.formats.safetensors import container as safetensors
from bonsai_mlx.formats.safetensors.mlx_pack import MlxMatrix, unprefixed


def read_tensors(
    folder: Path, settings: Fields, rename: Callable[[str], str | None] = str
) -> dict[str, Tensor]:
    """Return the tensors under their new names, without those that `rename` maps to None.

    `settings` is config.json, which says quantization MLX packed the matrices.
    """
    entries = safetensors.read_folder(folder)
    packed = {name.removesuffix(".weight") for name in entries if entries[name].dtype == "U32"}
    stored, quantization = {}, packing(settings, rename)
    for name, entry in entries.items():
        module, _, part = name.rpartition(".")
        if not (key := rename(name)):
            continue
        if module in packed and part == "weight":
            stored[key] = MlxMatrix.of(module, entries, quantization, known_as=key).tensor()
        elif part != "inv_freq" and not (module in packed and part in ("scales", "biases")):
            stored[key] = _dense(name, entry)
    return stored


def packing(settings: Fields, rename: Callable[[str], str | None] = str) -> Fields:
    """How config.json says that MLX packed the matrices.

    A module's own settings are keyed by its renamed, unprefixed name.
    """
    own = settings.section("quantization")
    section = own if own.values else settings.section("quantization_config")
    values = {
        unprefixed(rename(key) or key) if isinstance(value, dict) else key: value
        for key, value in section.values.items()
    }
    return Fields(values, section.source)


def model_name(path: Path) -> str:
    """A name for the model in this file or folder."""
    path = path.absolute()
    if path.parent.name == "snapshots":  # A folder in the Hub's cache is named for its commit.
        return path.parents[1].name.rpartition("--")[2]
    return unsplit_name(path.name).removesuffix(".gguf")


def _dense(name: str, entry: safetensors.StoredTensor) -> Tensor:
    if entry.dtype not in QuantType.__members__:
        raise ModelError(f"{entry.path}: {name} is packed, but is not the weight of an MLX layer.")
    qtype = QuantType[entry.dtype]
    return Tensor(entry.shape, qtype, entry.dtype, lambda: Matrix.dense(entry.read()))
