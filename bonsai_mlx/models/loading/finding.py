"""Which of a folder's files are the model."""

from pathlib import Path

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import adapters
from bonsai_mlx.formats.gguf.header import read_header
from bonsai_mlx.formats.names import is_accessory, is_litter, shard_name
from bonsai_mlx.formats.safetensors import container as safetensors
from bonsai_mlx.models.registry import ARCHITECTURES


def find_model(path: Path) -> Path:
    """Return the checkpoint folder, the ONNX graph or the GGUF that a user's path stands for."""
    if path.is_dir():
        return _model_in(path)
    adapters.refuse_files(path.parent, [path.name])
    if path.suffix != ".safetensors":
        return path
    if path.name not in safetensors.weight_files(path.parent):
        raise ModelError(
            f"{path} is not among the weights of a checkpoint folder, which are "
            f"{safetensors.SINGLE} or those in {safetensors.INDEX}, beside config.json."
        )
    return _model_in(path.parent)


def _model_in(folder: Path) -> Path:
    """Safetensors come first, then an ONNX graph, and then a GGUF."""
    names = sorted(path.name for path in folder.glob("*") if not is_litter(path.name))
    adapters.refuse_files(folder, names)
    ggufs = sorted({shard_name(name) for name in names if name.lower().endswith(".gguf")})
    graphs = sorted(
        str(path.relative_to(folder))
        for pattern in ("*.onnx", "onnx/*.onnx")
        for path in folder.glob(pattern)
        if not is_litter(path.name)
    )
    weights = safetensors.weight_files(folder)  # An index may be left over from a conversion.
    others = ["."] if any((folder / name).exists() for name in weights) else graphs
    if others or len(ggufs) > 1:  # A GGUF on its own says what it is when it is read.
        ggufs = [name for name in ggufs if not is_accessory(name)]
        ggufs = [name for name in ggufs if _may_be_a_model(folder / name)] or ggufs

    found = others or ggufs or ["."]
    if len(found) > 1:
        raise ModelError(f"{folder} holds several models. Name one of them: {', '.join(found)}.")
    return folder / found[0]


def _may_be_a_model(gguf: Path) -> bool:
    """Raise for an adapter. A damaged file counts, since it may be the one that the user means."""
    try:
        fields = read_header(gguf).fields
    except ModelError:
        return True
    adapters.refuse_gguf(fields)
    return fields.find("general.architecture", str) in ARCHITECTURES
