"""Which mmproj file belongs to which model, judged by their names.

A file's *family* is its name without `mmproj` and without quant types, so `Bonsai-27B-Q1_0.gguf`
and `Bonsai-27B-mmproj-BF16.gguf` are of one family. `mmproj-F16.gguf` names no family.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.names import is_accessory, is_litter, unsplit_name

_TYPE = r"(?:ud-)?(?:p?t?q|iq)\d(?:_(?:[01k]|g\d+|x{0,2}[sml]|nl))*|(?:bf|fp?)(?:16|32)|mxfp4|mtp"
_NOT_FAMILY = re.compile(rf"(?<![a-z\d])(?:mmproj(?:-model)?|{_TYPE})(?![a-z\d])")
_PREFERRED_TYPES = ("q8_0", "bf16", "f16", "f32")


def is_tower(name: str) -> bool:
    base = PurePosixPath(name).name.lower()
    return "mmproj" in base and base.endswith(".gguf") and not is_litter(name)


def name_beside(model: str, type_name: str) -> str:
    """The name that `convert` gives the tower of a GGUF."""
    return f"{model.removesuffix('.gguf')}-mmproj-{type_name}.gguf"


def name_to_pair(model: str, tower: str) -> str:
    """A name for a GGUF's own tower that still pairs with it among other models."""
    return tower if _family(tower) else f"{unsplit_name(model).removesuffix('.gguf')}-{tower}"


def own_towers(model: str, files: Collection[str], *, complete: bool = True) -> list[str]:
    """The towers that surely belong to a GGUF, the best first.

    Those are the towers of its family. Failing that, a tower that names no family counts if all the
    models are of one family, which can be told only if `files` is `complete`.
    """
    towers = _ranked(model, _within_reach(model, files))
    named = [tower for tower in towers if _family(tower) == _family(model) != ""]
    models = (name for name in files if name.lower().endswith(".gguf") and not is_litter(name))
    families = {_family(name) for name in models if not is_accessory(name)}
    if named or not complete or families - {_family(model)}:
        return named
    return [tower for tower in towers if not _family(tower)]


def pair(model: str, files: Collection[str], where: object) -> str | None:
    """The tower of a GGUF among all the files of its folder or repo. Raises if that is in doubt."""
    if own := own_towers(model, files):
        return own[0]
    taken = {_family(name) for name in files if not is_accessory(name)} - {""}
    if doubtful := [tower for tower in _within_reach(model, files) if _family(tower) not in taken]:
        raise _ambiguous(model, doubtful, where)
    return None


def choose(model: str, files: Collection[str], where: object) -> str | None:
    """The tower to use in a folder or repo that the user has named for its towers."""
    towers = _ranked(model, filter(is_tower, files))
    towers = [tower for tower in towers if _family(tower) == _family(model)] or towers
    if len({(PurePosixPath(tower).parent, _family(tower)) for tower in towers}) > 1:
        raise _ambiguous(model, towers, where)
    return next(iter(towers), None)


def _within_reach(model: str, files: Iterable[str]) -> list[str]:
    """The towers in a model's own folder, or above it."""
    folders = PurePosixPath(model).parents
    return [name for name in files if is_tower(name) and PurePosixPath(name).parent in folders]


def _ranked(model: str, towers: Iterable[str]) -> list[str]:
    """Sort towers, the best first.

    A tower that was converted with this very file leads, and one that was converted with another
    quantization trails. Among the rest, the nearest wins, and then the preferred type.
    """

    def rank(tower: str) -> tuple[object, ...]:
        made_for, _, ending = tower.lower().rpartition("mmproj")
        is_ours = made_for == f"{model.lower().removesuffix('.gguf')}-"
        is_another_s = bool(_NOT_FAMILY.search(PurePosixPath(made_for).name))
        lacks = (name not in re.split(r"[-.]", ending) for name in _PREFERRED_TYPES)
        return not is_ours, is_another_s, -tower.count("/"), *lacks, tower

    return sorted(towers, key=rank)


def _family(name: str) -> str:
    stem = unsplit_name(PurePosixPath(name).name).lower().removesuffix(".gguf")
    return "-".join(re.findall(r"[^\s_.-]+(?:\.\d+)*", _NOT_FAMILY.sub("", stem)))


def _ambiguous(model: str, towers: Iterable[str], where: object) -> ModelError:
    return ModelError(
        f"It is not clear which vision tower belongs to {model}, if any: {where} has "
        f"{', '.join(sorted(towers))}. Name the right one with --mmproj."
    )
