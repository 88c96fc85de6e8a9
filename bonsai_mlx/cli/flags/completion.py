"""The values that a shell offers. Each list is imported only when Tab is pressed."""

from collections.abc import Iterable

from click import Context, Parameter
from click.shell_completion import CompletionItem


def _starting(typed: str, words: Iterable[str]) -> list[CompletionItem]:
    return [CompletionItem(word) for word in words if word.startswith(typed)]


def _names_or_files(typed: str, names: Iterable[str]) -> list[CompletionItem]:
    """A shell takes words or files, not both: files, once no name starts this way."""
    return _starting(typed, names) or [CompletionItem(typed, "file")]


def models(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.hub.catalog import SHORT_NAMES

    return _names_or_files(typed, SHORT_NAMES)


def image_models(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.hub.catalog import PACKS

    return _names_or_files(typed, PACKS)


def any_models(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.hub.catalog import PACKS, SHORT_NAMES

    return _names_or_files(typed, [*SHORT_NAMES, *PACKS])


def downloads(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.hub.library import entries

    return _starting(typed, (entry.name for entry in entries() if entry.downloaded))


def drafts(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.engine.loading.settings import DRAFTS
    from bonsai_mlx.hub.catalog import SHORT_NAMES

    return _names_or_files(typed, [*DRAFTS, *SHORT_NAMES])


def backends(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.engine.loading.selection import backend_names

    return _starting(typed, backend_names())


def kv(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.engine.loading.settings import KV_SETTINGS

    return _starting(typed, KV_SETTINGS)


def quants(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.engine.loading.settings import QUANTS

    return _starting(typed, QUANTS)


def layouts(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.formats.gguf.type42 import LAYOUTS

    return _starting(typed, LAYOUTS)


def presets(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.engine.sampling.parameters import PRESETS

    return _starting(typed, PRESETS)


def targets(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.convert.targets import TARGETS

    return _starting(typed, TARGETS)
