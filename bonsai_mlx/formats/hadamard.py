"""The Hadamard rotation of Bonsai 2's weights, and how GGUF keys and MLX packs store it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Tensor

PREFIX = "prism.hadamard."
GROUPED_HEADS = f"{PREFIX}gdn_v_grouped"
MIN_BLOCK, MAX_BLOCK = 32, 4096

_METHOD = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_KEYS = {
    *_METHOD, "version", "tied_output", "block_size", "sign_mode", "sign_widths", "sign_values",
    "weight_names", "inverse_weight_names", "gdn_v_grouped",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Hadamard:
    """A rotation of a matrix's input: flip some signs, then apply H to each `block` columns.

    H is the normalized Walsh-Hadamard transform. A rotated matrix multiplies H(signs * x), and a
    row r of a rotated embedding means signs * H(r). Matrices that are rotated alike share rotation
    object.
    """

    signs: Floats  # +1 or -1 for each column.
    block: int  # A power of two.


def in_gguf(fields: Fields) -> bool:
    return any(key.startswith(PREFIX) for key in fields.values)


def from_gguf(
    fields: Fields, stored: Mapping[str, Tensor], embedding: str, tied: bool
) -> dict[str, Hadamard]:
    """Return the rotations by the file's tensor names. A tied head shares the embedding's."""
    if not in_gguf(fields):
        return {}
    source = fields.source
    _check_method(fields)
    version = fields.get(f"{PREFIX}version", int)
    tables = fields.items(f"{PREFIX}inverse_weight_names", str, [])
    matrices = fields.items(f"{PREFIX}weight_names", str)
    if tables not in ([], [embedding]) or embedding in matrices:
        raise ModelError(f"{source}: {embedding} alone belongs in {PREFIX}inverse_weight_names.")
    tied = tied and bool(tables)
    if (version, fields.get(f"{PREFIX}tied_output", bool, False)) != (2 if tied else 1, tied):
        raise ModelError(
            f"{source} has {PREFIX}version {version}. It must be 2, with tied_output, if the head "
            "is the rotated embedding, and otherwise 1, without."
        )

    block, explicit = fields.get(f"{PREFIX}block_size", int), _explicit_signs(fields)

    @cache
    def of_width(width: int) -> Hadamard:
        if explicit is not None and width not in explicit:
            raise ModelError(f"{source}: {PREFIX}sign_widths lacks {width}.")
        signs = np.ones(width, np.float32) if explicit is None else explicit[width]
        return _checked(signs, block, source)

    return {name: of_width(_width(stored, name, source)) for name in (*tables, *matrices)}


def to_gguf(
    rotations: Mapping[str, Hadamard], embedding: str, tied: bool, grouped_heads: bool
) -> dict[str, object]:
    """Return the GGUF keys for these rotations, which are keyed by GGUF's tensor names."""
    if not rotations:
        return {}
    distinct = sorted(set(rotations.values()), key=lambda rotation: len(rotation.signs))
    widths = [len(rotation.signs) for rotation in distinct]
    if len({rotation.block for rotation in distinct}) > 1 or len(set(widths)) < len(widths):
        raise ModelError(
            "A GGUF has one Hadamard block, and one set of signs for each width. "
            "This model has several, so it cannot be converted."
        )
    tables = [embedding] if embedding in rotations else []
    tied = tied and bool(tables)
    keys = _METHOD | {
        "version": 2 if tied else 1,
        "tied_output": tied,
        "block_size": distinct[0].block,
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": np.concatenate([rotation.signs for rotation in distinct])
        .astype(int)
        .tolist(),
        "weight_names": [name for name in rotations if name != embedding],
        "inverse_weight_names": tables,
        "gdn_v_grouped": grouped_heads,
    }
    return {PREFIX + key: value for key, value in keys.items() if value}


def from_pack(
    settings: Fields, stored: dict[str, Tensor], rename: Callable[[str], str | None], embedding: str
) -> dict[str, Hadamard]:
    """Return an MLX pack's rotations by their matrices' names, taking its signs out of `stored`."""
    source = settings.source
    if not settings.get("model_type", str).startswith("prism_hadamard"):
        return {}
    settings.require({"schema_version": 2, "gdn_activation_layout": "grouped"})
    _check_method(Fields.read(source.with_name("hadamard.json"), optional=True))

    @cache
    def shared(signs: bytes, block: int) -> Hadamard:
        return _checked(np.frombuffer(signs, np.float32), block, source)

    rotations = {}
    for module in (Fields(item, source) for item in settings.get("modules", list)):
        name = rename(f"{module.get('path', str)}.weight")
        if name is None or not (block := module.get("block", int)):  # Not ours, or not rotated.
            continue
        signs = stored.pop(name.removesuffix("weight") + "signs", None)
        width = _width(stored, name, source)
        if not signs or signs.shape != (width,):
            raise ModelError(f"{source} says that {name} is rotated, but its signs are not there.")
        if module.get("embedding", bool, False) != (name == embedding):
            raise ModelError(f"{source} mistakes whether {name} is the embedding.")
        rotations[name] = shared(signs.read().floats().tobytes(), block)
    return rotations


def _check_method(fields: Fields) -> None:
    """Refuse unknown keys and methods, which might silently change what the weights mean."""
    own = {key.removeprefix(PREFIX) for key in fields.values if key.startswith(PREFIX)}
    if unknown := own - _KEYS:
        raise ModelError(
            f"{fields.source} has the key {PREFIX + min(unknown)!r:.80}, which is not supported."
        )
    fields.require({PREFIX + key: value for key, value in _METHOD.items()})
    fields.find(GROUPED_HEADS, bool)


def _explicit_signs(fields: Fields) -> dict[int, Floats] | None:
    """Return the signs for each width of matrix, or None if all signs are +1."""
    mode = fields.get(f"{PREFIX}sign_mode", str)
    if mode == "identity":
        return None
    fields.require({f"{PREFIX}sign_mode": "explicit"})
    widths, values = (fields.items(f"{PREFIX}sign_{key}", int) for key in ("widths", "values"))
    if min(widths, default=0) < 1 or sum(set(widths)) != len(values) or sum(widths) != len(values):
        raise ModelError(
            f"{fields.source} is damaged: {PREFIX}sign_widths do not divide up its signs."
        )
    parts = np.split(np.array(values, np.float32), np.cumsum(widths)[:-1])
    return dict(zip(widths, parts, strict=True))


def _width(stored: Mapping[str, Tensor], name: str, source: Path) -> int:
    if name not in stored:
        raise ModelError(f"{source} says that {name!r:.80} is rotated, but has no such tensor.")
    return stored[name].shape[-1]


def _checked(signs: Floats, block: int, source: Path) -> Hadamard:
    if not MIN_BLOCK <= block <= MAX_BLOCK or block.bit_count() != 1 or len(signs) % block:
        raise ModelError(
            f"{source} has a Hadamard block of {block:,}. It must be a power of two from "
            f"{MIN_BLOCK} to {MAX_BLOCK:,} that divides {len(signs):,}."
        )
    if not np.all(np.abs(signs) == 1):
        raise ModelError(f"{source} is damaged: its rotation has signs other than +1 and -1.")
    return Hadamard(signs, block)
