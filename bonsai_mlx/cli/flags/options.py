"""The flags that commands share. Each is a Python keyword of the same name."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.base.checks import check_path
from bonsai_mlx.base.files import read_json, read_text
from bonsai_mlx.cli.flags import completion
from bonsai_mlx.cli.flags.settings import Group, setting
from bonsai_mlx.hub import DEFAULT_MODEL
from bonsai_mlx.text.thinking import EFFORTS

if TYPE_CHECKING:
    from bonsai_mlx.engine.loading.settings import LoadSettings
    from bonsai_mlx.engine.options import Options

# Completes as a file. Whatever reads it does the checks.
PATH = click.Path(readable=False, path_type=Path)


def load_settings(picked: dict[str, Any]) -> "LoadSettings":
    from bonsai_mlx.engine.loading.settings import LoadSettings

    return LoadSettings.parse(**picked)


def reply_options(picked: dict[str, Any]) -> "Options":
    """Call this before a model is fetched, so that a wrong flag costs no download."""
    from bonsai_mlx.engine.options import Options

    return Options.parse(picked)


def _json_file(path: str) -> Any:
    return read_json(check_path("--json-schema", path))


def _text_file(path: str) -> str:
    return read_text(check_path("--grammar", path))


def backend_list(values: Iterable[str]) -> list[str]:
    """A flag that names several backends may be repeated, or hold commas."""
    from bonsai_mlx.engine.loading.selection import check_backend
    from bonsai_mlx.registry import usable

    names = [name for value in values for name in value.split(",")]
    for name in names:
        check_backend(name)
        if name != "auto":
            usable(name)
    return names


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
prompt = click.option(
    "-p", "--prompt", help="The prompt; - reads standard input, as does a pipe alone."
)

repairs = Group(
    setting(
        "--tokenizer",
        type=PATH,
        metavar="FILE",
        help="A tokenizer.json, for a model that has none.",
    ),
    setting(
        "--layout",
        metavar="NAME",
        shell_complete=completion.layouts,
        help="What GGUF type 42 means, if the file leaves it open: q2_0, q2_0_legacy, tq2_0_g128.",
    ),
)
source = Group(
    setting(
        "-m",
        "--model",
        metavar="MODEL",
        shell_complete=completion.models,
        default=DEFAULT_MODEL,
        show_default=True,
        help="A short name, a GGUF or ONNX file, a folder, a Hub repo, or demo.",
    ),
    repairs,
)
threads = setting("--threads", type=int, metavar="N", help="[default: the performance cores]")
kv = setting(
    "--kv",
    metavar="TYPE",
    shell_complete=completion.kv,
    help="KV cache: f16 (the default), q8, q4 or auto.",
)
quant = setting(
    "--quant",
    metavar="TYPE",
    shell_complete=completion.quants,
    help="Round a dense model while loading: q8_0 or q4_0.",
)
context = setting(
    "-c",
    "--context",
    "--max-seq-len",
    type=int,
    metavar="N",
    help="[default: the model's, or what fits]",
)
resources = Group(
    setting(
        "--backend",
        shell_complete=completion.backends,
        metavar="NAME",
        help="auto (the default), metal, cuda, cpu, cpu:TIER, mlx or reference.",
    ),
    threads,
    context,
    kv,
    setting("--kv-memory", type=float, metavar="MB", help="The most for KV.  [default: what fits]"),
    setting(
        "--cache-memory",
        type=float,
        metavar="MB",
        help="KV kept for reuse.  [default: one context]",
    ),
    setting(
        "--prompt-cache",
        type=click.Path(file_okay=False, readable=False, path_type=Path),
        metavar="DIR",
        help="Keep computed prompts in this folder, for later runs.",
    ),
    setting(
        "--prompt-cache-size",
        type=float,
        metavar="MB",
        help="The most for that folder.  [default: 10000]",
    ),
    setting(
        "--draft",
        metavar="HOW",
        shell_complete=completion.drafts,
        help="Speculation: mtp (the file's own layer), lookup, off, or a smaller MODEL.  "
        "[default: mtp if it is there, or lookup]",
    ),
    quant,
)
model = Group(source, resources)
for_comparing = Group(source, threads, kv, quant)  # For commands that run several backends.

choosing = Group(
    setting(
        "-n",
        "--max-tokens",
        type=int,
        metavar="N",
        help="The longest reply.  [default: 2048; 32768 for a hybrid that thinks]",
    ),
    setting(
        "--temperature", "--temp", type=float, help="0 is greedy.  [default: the model's, or 0.5]"
    ),
    setting("--top-k", type=int, metavar="N", help="0 is off.  [default: the model's, or 20]"),
    setting("--top-p", type=float, help="1 is off.  [default: the model's, or 0.85]"),
    setting(
        "--min-p", type=float, help="Drop tokens with less than this share of the best's odds."
    ),
    setting("--repetition-penalty", type=float, help="For the last 64 tokens; 1 is off."),
    setting("--presence-penalty", type=float, help="For each token that the reply has used."),
    setting("--frequency-penalty", type=float, help="For each use of a token in the reply."),
    setting("--seed", type=int, metavar="N", help="Makes a sampled reply repeatable."),
    setting("--stop", multiple=True, help="End the reply before this text. Repeatable."),
    setting(
        "--preset",
        metavar="NAME",
        shell_complete=completion.presets,
        help="greedy, precise, balanced, creative or code.",
    ),
    setting("--ignore-eos", is_flag=True, help="Go on past the model's end token."),
    setting("--think/--no-think", help="Reason first, if the model can.  [default: the model's]"),
    setting("--thinking-budget", type=int, metavar="N", help="Close the reasoning after N tokens."),
    setting(
        "--reasoning-effort",
        metavar="LEVEL",
        shell_complete=click.Choice(EFFORTS).shell_complete,
        help=f"{', '.join(EFFORTS)}. The model gets its nearest.",
    ),
    setting(
        "--preserve-thinking/--no-preserve-thinking",
        help="Show the model its earlier reasoning, if its template can.",
    ),
)
sampling = Group(
    choosing,
    setting("--system", help="A system message."),
    setting(
        "--json-schema",
        "schema",
        type=_json_file,
        shell_complete=PATH.shell_complete,
        metavar="FILE",
        help="Reply in this JSON Schema.",
    ),
    setting("--regex", help="Reply with text that this matches whole."),
    setting(
        "--grammar",
        type=_text_file,
        shell_complete=PATH.shell_complete,
        metavar="FILE",
        help="Reply in this Lark or GBNF grammar.",
    ),
)
