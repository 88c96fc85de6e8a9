"""Which of a repo's files make up a model, judged by their names.

A model's *main file* stands for it: a GGUF's first shard, an ONNX graph, or a folder's safetensors
or index. A repo may hold several models, such as one for each quantization.
"""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bonsai_mlx.formats import pooling
from bonsai_mlx.formats.model_file import inside
from bonsai_mlx.formats.names import is_accessory, is_litter, shard_name, shard_names, unsplit_name
from bonsai_mlx.formats.safetensors.container import INDEX, SINGLE, shard_files
from bonsai_mlx.hub.catalog import PACK_INDEX, PACK_PARTS

_GENAI = "genai_config.json"

# Most wanted first. K-quants come last, since they are rounded as they load.
_PREFERRED_ENDINGS = (
    "-PTQ1_0.gguf", "-PQ2_0.gguf", "-Q1_0.gguf", "-Q2_0_g64.gguf", "-Q2_g64.gguf", "-Q2_0.gguf",
    "Q8_0.gguf", "Q4_0.gguf", "/model_q2f16.onnx", "/model_q2.onnx", "/model_q1.onnx", "F16.gguf",
    "Q6_K.gguf", "Q5_K_M.gguf", "Q4_K_M.gguf",
)  # fmt: skip
_DRAFT_LAYER = re.compile(r"(?<=\d_0)-mtp(-\w+)?(?=\.gguf$)", re.I)
_FLOATS = re.compile(r"fp?(16|32)\.gguf$", re.I)

_OPTIONAL = (
    "tokenizer_config.json", "generation_config.json", "chat_template.jinja", "hadamard.json",
    "preprocessor_config.json", "processor_config.json", pooling.MODULES, pooling.SETTINGS,
)  # fmt: skip


class Companions(NamedTuple):
    """The files with fixed names that go with a main file."""

    settings: tuple[str, ...] = ()  # Enough to tell whether we run the model.
    optional: tuple[str, ...] = ()
    needed: tuple[str, ...] = ()


def companions(main: str, files: Collection[str]) -> Companions:
    def present(*names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in files)

    if main.endswith(".gguf"):
        return Companions(needed=tuple(shard_names(main)[1:]))
    if main == PACK_INDEX:
        return Companions((PACK_INDEX,), needed=PACK_PARTS)
    if _stands_alone(main, files):
        settings = present(_beside(main, "config.json"), _beside(main, _GENAI))
        optional = present(*(_beside(main, name) for name in _OPTIONAL))
        return Companions(settings, optional, (_beside(main, "tokenizer.json"),))
    return Companions(("config.json",), present(*_OPTIONAL), ("tokenizer.json",))


def weight_files(main: str, path: Path) -> list[str]:
    """The repo's files that an index or a graph refers to. These may have any names."""
    names: set[str] = set()
    if main == INDEX:
        names = shard_files(path)
    elif main.endswith(".onnx"):
        from bonsai_mlx.formats.onnx.tensors import data_files

        names = data_files(path)
    return sorted(inside(Path(main).parent, name, path).as_posix() for name in names)


def is_folder(main: str) -> bool:
    """Whether the model is opened by its folder, and not by its main file."""
    return main in (SINGLE, INDEX, PACK_INDEX)


def main_files(files: Collection[str]) -> list[str]:
    """Each model's main file. A split GGUF's first shard is named even if it is missing."""
    mains = {shard_name(n) for n in files if is_folder(n) or n.endswith((".gguf", ".onnx"))}
    return sorted(name for name in mains if not is_accessory(name) and not is_litter(name))


def same_model(main: str, other: str) -> bool:
    """Whether two main files stand for one model, however its weights are sharded."""
    return {main, other} == {SINGLE, INDEX} or unsplit_name(main) == unsplit_name(other)


def tagged(files: Collection[str], tag: str, *, anywhere: bool = False) -> list[str]:
    """The GGUFs whose names end in a quantization's tag, or with `anywhere` have it as a word.

    So `Q2_0` never finds PQ2_0, and finds Q2_0_g64 only with `anywhere`.
    """
    end = r"(?![a-z\d])" if anywhere else r"\.gguf$"
    word = re.compile(rf"(?<![a-z\d]){re.escape(tag.removesuffix('.gguf'))}{end}", re.I)
    ggufs = {main: unsplit_name(main) for main in main_files(files) if main.endswith(".gguf")}
    if "mtp" not in tag:  # The type that ends such a file's name is only its draft layer's.
        ggufs = {main: _DRAFT_LAYER.sub("-mtp", name) for main, name in ggufs.items()}
    return [main for main, name in ggufs.items() if word.search(name)]


def preferred(files: Collection[str]) -> str | None:
    """The main file to use when the user names only the repo, or None if there is no clear one."""
    # A file with a draft layer ranks just after the same one without.
    mains = sorted(main_files(files), key=_has_draft_layer)
    plain = {name: _DRAFT_LAYER.sub("", unsplit_name(name)).lower() for name in mains}
    ranked = [name for name in (SINGLE, INDEX, PACK_INDEX) if name in mains]
    ranked += [
        name for end in _PREFERRED_ENDINGS for name in mains if plain[name].endswith(end.lower())
    ]
    ranked += [name for name in mains if _stands_alone(name, files)]
    ggufs = [name for name in mains if name.endswith(".gguf")]
    if len(ggufs) == 1:
        ranked += ggufs
    return next(iter(ranked), None)


def substitute(gone: str, files: Collection[str]) -> str | None:
    """The best GGUF to replace a file that is `gone`. Floats would be far too large to count."""
    ggufs = [n for n in files if n.endswith(".gguf") and not _FLOATS.search(unsplit_name(n))]
    return preferred(
        [name for name in ggufs if _has_draft_layer(name) or not _has_draft_layer(gone)]
    )


def _has_draft_layer(name: str) -> bool:
    return bool(_DRAFT_LAYER.search(unsplit_name(name)))


def _stands_alone(main: str, files: Collection[str]) -> bool:
    """Whether a graph's folder needs nothing from the repo's top, as onnxruntime-genai's builds."""
    own = (_beside(main, name) in files for name in (_GENAI, "tokenizer.json"))
    return main.endswith(".onnx") and all(own)


def _beside(main: str, name: str) -> str:
    return str(PurePosixPath(main).parent / name)
