"""Shell completion of values. Each list is imported only when Tab is pressed."""

from collections.abc import Iterable

from click import Context, Parameter
from click.shell_completion import CompletionItem


def _matching(typed: str, words: Iterable[str]) -> list[CompletionItem]:
    return [CompletionItem(word) for word in words if word.startswith(typed)]


def _names_or_files(typed: str, names: Iterable[str]) -> list[CompletionItem]:
    """Offer the matching names, or files if none match. A shell cannot take both at once."""
    return _matching(typed, names) or [CompletionItem(typed, "file")]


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

    return _matching(typed, (entry.name for entry in entries() if entry.downloaded))


def drafts(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.engine.option_declarations import DRAFTS
    from bonsai_mlx.hub.catalog import SHORT_NAMES

    return _names_or_files(typed, [*DRAFTS, *SHORT_NAMES])


def backends(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.engine.loading.backend_selection import backend_names

    return _matching(typed, backend_names())


def layouts(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.formats.gguf.type42 import LAYOUTS

    return _matching(typed, LAYOUTS)


def targets(context: Context, parameter: Parameter, typed: str) -> list[CompletionItem]:
    from bonsai_mlx.convert.targets import TARGETS

    return _matching(typed, TARGETS)
