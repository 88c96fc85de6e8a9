"""Resolves what a user types after --model to a file or a folder."""

import difflib
import os
from collections.abc import Callable
from pathlib import Path

from bonsai_mlx.base.errors import InputError, ModelError
from bonsai_mlx.formats import lora
from bonsai_mlx.hub import local
from bonsai_mlx.hub.address import Address, address_of
from bonsai_mlx.hub.catalog import PACK_INDEX, PACKS, PUBLISHED, WITH_DRAFT_LAYER

DEMO = Path(__file__).parent.parent / "demo.gguf"

Source = str | os.PathLike[str]


def resolve(model: Source, models_dir: Source | None = None) -> Source:
    """Return the local model that a name stands for, or else the name or path as it is.

    A path wins, and so does a download of ours. A local model wins over a new download.
    """
    if on_disk(model) or not (found := local.find(str(model), models_dir)):
        return model
    if not (address := address_of(model)):
        return found
    from bonsai_mlx.hub.repos import find_cached  # huggingface_hub is slow to import.

    return model if find_cached(address) else found


def locate(model: Source, check_settings: Callable[[Path], object]) -> Path:
    """Return a model's file or folder, downloading it if it is a name and not in the cache.

    `check_settings` gets a folder with only a repo's settings, and may raise before any
    weights are downloaded.
    """
    if is_image(model):
        raise ModelError(f"{model} makes pictures, not text. Use `bonsai-mlx image -m {model}`.")
    if path := on_disk(resolve(model)):
        return path
    if address := address_of(model):
        return _fetch(address, check_settings)
    raise ModelError(f"{_why_not_found(model)} To try without a download, use --model demo.")


def locate_pack(model: Source) -> Path:
    """Return an image model's folder, downloading it if necessary."""
    if path := on_disk(resolve(model)):
        lora.refuse_files(path, (file.name for file in path.glob("*")))
        return path
    address = address_of(model)
    if address and address.is_whole_repo:
        return _fetch(address._replace(file=PACK_INDEX), check_settings=lambda _: None)
    raise ModelError(f"There is no image model at {model}. The short names are {', '.join(PACKS)}.")


def on_disk(model: Source) -> Path | None:
    """The model's path, if there is such a file or folder. A path wins over a name on the Hub."""
    if not isinstance(model, str | os.PathLike) or not model:
        raise InputError(f"A model is a name or a path, not {model!r:.40}.")
    path = DEMO if model == "demo" else Path(os.path.expanduser(model))
    return path if os.path.exists(path) else None


def is_on_hub(model: Source) -> bool:
    return address_of(model) is not None


def is_image(model: Source) -> bool:
    """Whether the model makes pictures, as far as can be told without a download."""
    if path := on_disk(resolve(model)):
        return os.path.exists(path / PACK_INDEX)
    return address_of(model) in map(address_of, PACKS)


def with_draft_layer(model: Source) -> Source:
    """The short name of a published model's file with a draft layer. Other models stay as given."""
    for name, published in PUBLISHED.items():
        others = (address_of(name.removesuffix(WITH_DRAFT_LAYER)), Address(published.repo.lower()))
        if name.endswith(WITH_DRAFT_LAYER) and address_of(str(model).lower()) in others:
            return model if on_disk(model) else name
    return model


def _why_not_found(model: Source) -> str:
    typed = str(model).lower()
    if of_that_size := [name for name in PUBLISHED if typed in ("all", name.split("-")[1])]:
        return (
            f"'{model}' is not a model's name. PrismML's Bonsai-demo takes a size in BONSAI_MODEL, "
            "but bonsai-mlx reads a name from the same variable. Unset it, or give --model one of "
            f"{', '.join(of_that_size)}."
        )
    hint = ""
    if "://" in typed:
        hint = " Name a model on the Hub as OWNER/REPO, OWNER/REPO:TAG or OWNER/REPO/FILE.gguf."
    elif difflib.get_close_matches(typed, PUBLISHED):
        hint = f" The models that have short names are {', '.join(PUBLISHED)}."
    return f"There is no model at {model}.{hint}"


def _fetch(address: Address, check_settings: Callable[[Path], object]) -> Path:
    from bonsai_mlx.hub.repos import fetch_model  # huggingface_hub is slow to import.

    return fetch_model(address, check_settings)
