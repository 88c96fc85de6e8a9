"""Matches a file's tensors with an architecture's table of tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import Tensor
from bonsai_mlx.models.architecture import Role, TensorSpec
from bonsai_mlx.models.config import Config

Key = Callable[[TensorSpec], str]  # Gives a tensor's name in one file format.


def with_vocabulary(config: Config, stored: Mapping[str, Tensor], key: Key, source: Path) -> Config:
    """Take the vocabulary size from the embedding's rows, whatever the settings say."""
    if (name := key(config.tensor(Role.EMBEDDING))) not in stored:
        raise ModelError(f"{source} lacks the tensor {name}.")
    config = replace(config, vocabulary=stored[name].shape[0])
    config.check(source)
    return config


def select_tensors(
    config: Config, stored: Mapping[str, Tensor], key: Key, source: Path
) -> dict[str, Tensor]:
    """Give stored tensors our names, checking that they are exactly those that `config` implies."""
    specs = list(config.tensors())
    shapes = {key(spec): spec.shape for spec in specs}
    check_shapes(shapes, stored, source, f"{config.architecture} model")
    return {spec.name: stored[key(spec)] for spec in specs}


def check_shapes(
    shapes: Mapping[str, tuple[int, ...]], stored: Mapping[str, Tensor], source: Path, what: str
) -> None:
    """Check that the stored tensors have exactly these names and shapes, which make up a `what`."""
    for name, shape in shapes.items():
        if name not in stored:
            raise ModelError(f"{source} lacks the tensor {name}.")
        if stored[name].shape != shape:
            raise ModelError(
                f"{source}: {name} has shape {list(stored[name].shape)}, "
                f"but the model's settings imply {list(shape)}."
            )
    if others := stored.keys() - shapes.keys():
        raise ModelError(
            f"{source} has the tensor {min(others)!r}, which is no part of a plain {what}. "
            "This variant is not supported."
        )


def with_draft_layer(
    config: Config, stored: Mapping[str, Tensor], key: Key, prefix: str
) -> tuple[Config, dict[str, Tensor]]:
    """Enable the draft layer if the tensors with `prefix` make a whole one, and else drop them."""
    drafting = replace(config, draft_layer=True)
    shapes = {key(spec): spec.shape for spec in drafting.tensors() if spec.layer == config.layers}
    own = {name: tensor for name, tensor in stored.items() if not name.startswith(prefix)}
    draft = {name: stored[name] for name in shapes if name in stored and name not in own}
    if shapes and shapes == {name: tensor.shape for name, tensor in draft.items()}:
        return drafting, own | draft
    return replace(config, draft_layer=False), own


def select_rotations(
    config: Config, stored: Mapping[str, Hadamard], key: Key, source: Path
) -> dict[str, Hadamard]:
    """Give rotations our names, checking that each belongs to a matrix that may be rotated."""
    names = {key(s): s.name for s in config.tensors() if s.role not in (Role.VECTOR, Role.GATE)}
    if others := stored.keys() - names.keys():
        raise ModelError(f"{source} says that {min(others)} is rotated, which is not supported.")
    return {names[name]: rotation for name, rotation in stored.items()}
