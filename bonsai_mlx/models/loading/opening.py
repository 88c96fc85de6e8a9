"""Opens what a user types after --model as a Checkpoint, whatever its format."""

from dataclasses import replace
from pathlib import Path

from bonsai_mlx.base.checks import check_choice, check_path
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats import lora
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.gguf import type42
from bonsai_mlx.formats.gguf.header import read_header
from bonsai_mlx.formats.names import is_accessory, is_litter, shard_name
from bonsai_mlx.formats.safetensors import container as safetensors
from bonsai_mlx.formats.tower_names import is_tower
from bonsai_mlx.hub import sources
from bonsai_mlx.hub.address import address_of
from bonsai_mlx.hub.local import LocalModel
from bonsai_mlx.hub.sources import Source
from bonsai_mlx.models.loading import from_folder, from_gguf
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.registry import ARCHITECTURES, find_architecture


def locate(model: Source) -> Path:
    """Return a model's file or folder, downloading it if it is a name and not in the cache."""
    address = None if sources.on_disk(model) else address_of(model)
    if address and is_tower(address.file or ""):
        raise from_gguf.tower_is_no_model(model)
    return sources.locate(model, check_supported)


def check_supported(folder: Path) -> None:
    """Refuse a model that we do not run, from its config files alone."""
    genai = Fields.read(folder / "genai_config.json", optional=True)
    if genai.values and not (folder / "config.json").exists():
        find_architecture(genai.section("model").get("type", str), genai.source)
    else:
        from_folder.read_settings(folder)


def open_checkpoint(
    model: Source, *, tokenizer: Source | None = None, layout: str | None = None
) -> Checkpoint:
    """Open a model. `tokenizer` and `layout` supply what some GGUF files leave out."""
    if layout is not None:
        check_choice("layout", layout, type42.LAYOUTS)
    model = sources.resolve(model)
    path = find_model(locate(model))
    if tokenizer is not None:
        tokenizer = check_path("tokenizer", tokenizer)
        if tokenizer.is_dir():
            tokenizer /= "tokenizer.json"
    checkpoint = _read(path, tokenizer, layout)
    return replace(checkpoint, local=model) if isinstance(model, LocalModel) else checkpoint


def _read(path: Path, tokenizer: Path | None, layout: str | None) -> Checkpoint:
    if path.is_dir():
        return from_folder.read(path, tokenizer=tokenizer)
    if path.suffix == ".onnx":
        from bonsai_mlx.models.loading import from_onnx  # onnx is slow to import.

        return from_onnx.read(path, tokenizer=tokenizer)
    return from_gguf.read(path, tokenizer=tokenizer, layout=layout)


def find_model(path: Path) -> Path:
    """Return the checkpoint folder, the ONNX graph or the GGUF that a user's path stands for."""
    if path.is_dir():
        return _model_in(path)
    lora.refuse_files(path.parent, [path.name])
    if path.suffix != ".safetensors":
        return path
    if path.name not in safetensors.weight_files(path.parent):
        raise ModelError(
            f"{path} is not among the weights of a checkpoint folder, which are "
            f"{safetensors.SINGLE} or those in {safetensors.INDEX}, beside config.json."
        )
    return _model_in(path.parent)


def _model_in(folder: Path) -> Path:
    """Pick a folder's model: safetensors come first, then an ONNX graph, and then a GGUF."""
    names = sorted(path.name for path in folder.glob("*") if not is_litter(path.name))
    lora.refuse_files(folder, names)
    ggufs = sorted({shard_name(name) for name in names if name.lower().endswith(".gguf")})
    graphs = sorted(
        str(path.relative_to(folder))
        for pattern in ("*.onnx", "onnx/*.onnx")
        for path in folder.glob(pattern)
        if not is_litter(path.name)
    )
    weights = safetensors.weight_files(folder)  # An index may be left over from a conversion.
    non_gguf = ["."] if any((folder / name).exists() for name in weights) else graphs
    if non_gguf or len(ggufs) > 1:  # A lone GGUF is checked later, as it is read.
        ggufs = [name for name in ggufs if not is_accessory(name)]
        ggufs = [name for name in ggufs if _may_be_a_model(folder / name)] or ggufs

    found = non_gguf or ggufs or ["."]
    if len(found) > 1:
        raise ModelError(f"{folder} holds several models. Name one of them: {', '.join(found)}.")
    return folder / found[0]


def _may_be_a_model(gguf: Path) -> bool:
    """Whether a GGUF is a candidate. A damaged file is, since the user may well mean it.

    A GGUF that holds an adapter, such as a LoRA, raises an error.
    """
    try:
        fields = read_header(gguf).fields
    except ModelError:
        return True
    lora.refuse_gguf(fields)
    return fields.find("general.architecture", str) in ARCHITECTURES
