"""The flags that commands share, derived from the declarations of the Python keywords."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.base.checks import check_path
from bonsai_mlx.base.files import read_json, read_text
from bonsai_mlx.cli.flags import completion
from bonsai_mlx.cli.flags.settings import Flag, Group, setting
from bonsai_mlx.engine.option_declarations import GENERATE_OPTIONS, LOAD_OPTIONS, OUTPUT_FORMS
from bonsai_mlx.hub import DEFAULT_MODEL

if TYPE_CHECKING:
    from bonsai_mlx.engine.loading.settings import LoadSettings
    from bonsai_mlx.engine.options import Options

# Completes as a file. Whatever reads the file does the checks.
PATH = click.Path(readable=False, path_type=Path)


def load_settings(picked: dict[str, Any]) -> "LoadSettings":
    from bonsai_mlx.engine.loading.settings import LoadSettings

    return LoadSettings.parse(**picked)


def of_one_model(picked: dict[str, Any]) -> list[str]:
    """Return the names of the picked options that cannot be passed on to another model."""
    return [name for name in _OF_ONE_MODEL if picked.get(name) not in (None, "lookup", "off")]


def reply_options(picked: dict[str, Any]) -> "Options":
    """Check a reply's flags. Call this before a model is fetched, so a typo costs no download."""
    from bonsai_mlx.engine.options import Options

    return Options.parse(picked)


def backend_list(values: Iterable[str]) -> list[str]:
    """Check the backends named by a flag that may be repeated, or hold commas."""
    from bonsai_mlx.engine.loading.backend_selection import check_backend
    from bonsai_mlx.registry import usable

    names = [name for value in values for name in value.split(",")]
    for name in names:
        check_backend(name)
        if name != "auto":
            usable(name)
    return names


def _json_file(path: str) -> Any:
    return read_json(check_path("--json-schema", path))


def _text_file(path: str) -> str:
    return read_text(check_path("--grammar", path))


# What click needs beyond a declaration: by the option's Python type, and for some by name.
_BY_TYPE: dict[type, dict[str, Any]] = {
    int: {"type": int, "metavar": "N"},
    float: {"type": float},
    bool: {"is_flag": True},
}
_BY_NAME: dict[str, dict[str, Any]] = {
    "backend": {"shell_complete": completion.backends},
    "draft": {"shell_complete": completion.drafts},
    "grammar": {"type": _text_file, "shell_complete": PATH.shell_complete},
    "layout": {"shell_complete": completion.layouts},
    "models_dir": {"type": click.Path(file_okay=False, readable=False, path_type=Path)},
    "mmproj": {"shell_complete": PATH.shell_complete},
    "prompt_cache": {"type": click.Path(file_okay=False, readable=False, path_type=Path)},
    "schema": {"type": _json_file, "shell_complete": PATH.shell_complete},
    "stop": {"multiple": True},
    "tokenizer": {"type": PATH},
}


def flag(name: str) -> Flag:
    """Return the flag for a keyword of `load` or `generate`."""
    option = (LOAD_OPTIONS | GENERATE_OPTIONS)[name]
    spellings = option.flags or [f"--{name.replace('_', '-')}"]
    details: dict[str, Any] = {"help": option.help, "metavar": option.metavar}
    if isinstance(option.accepts, Collection):
        details["shell_complete"] = click.Choice(option.accepts).shell_complete
    details |= _BY_TYPE.get(option.types[0], {}) | _BY_NAME.get(name, {})
    return setting(*spellings, name, **details)


def _flags(names: Iterable[str]) -> Group:
    return Group(*[flag(name) for name in names])


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
prompt = click.option(
    "-p", "--prompt", help="The prompt; - reads standard input, as does a pipe alone."
)
images = Flag(
    "--image",
    "images",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="Show the model this image, before the prompt. Repeatable.",
)
threads, context, kv, models_dir = map(flag, ("threads", "context", "kv", "models_dir"))

repairs = _flags(["tokenizer", "layout"])  # These supply what a model's file lacks.
# Flags that suit one model and would spoil another. --draft is one unless it is lookup or off.
_OF_ONE_MODEL = ("mmproj", "tokenizer", "layout", "quant", "draft")
source = Group(
    setting(
        "-m",
        "--model",
        metavar="MODEL",
        shell_complete=completion.models,
        default=DEFAULT_MODEL,
        help="A short name, a GGUF or ONNX file, a folder, a Hub repo, or demo.",
    ),
    models_dir,
    repairs,
)
model = Group(source, _flags(name for name in LOAD_OPTIONS if name not in source.keywords))
for_comparing = Group(source, threads, kv, flag("quant"))  # For commands that run several backends.

# The flags that choose tokens are also a server's defaults. These others suit only one job.
_OF_ONE_JOB = ("system", *OUTPUT_FORMS, "raw", "logprobs")
choosing = _flags(
    name for name, option in GENERATE_OPTIONS.items() if option.help and name not in _OF_ONE_JOB
)
sampling = Group(choosing, _flags(["system", *OUTPUT_FORMS]))
