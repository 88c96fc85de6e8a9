"""A setting is a flag that a variable can stand in for. The flag wins."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from bonsai_mlx.cli.flags.variables import PREFIX, Variables

Command = TypeVar("Command", bound=Callable[..., Any])

# A flag also beats the variables of the settings that it covers or rules out.
_FORMS = ("schema", "regex", "grammar")
_COVERS = {
    "preset": ("temperature", "top_k", "top_p"),
    "raw": ("system", "think"),
    "reasoning_effort": ("think",),
    **dict.fromkeys(_FORMS, _FORMS),
}


def setting(*names: str, **details: Any) -> Callable[[Command], Command]:
    """As `click.option`. The variable of --top-k is BONSAI_TOP_K, and with neither it is None."""
    name = next(name for name in names if name.startswith("--")).split("/")[0]
    variable = PREFIX + name.removeprefix("--").replace("-", "_").upper()
    return click.option(*names, cls=_Setting, **{"envvar": variable, "default": None, **details})


class _Setting(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        from_file = ctx.ensure_object(Variables).from_file
        return from_file.get(str(self.envvar)) or super().resolve_envvar_value(ctx)

    def value_from_envvar(self, ctx: click.Context) -> Any:
        if value := self.resolve_envvar_value(ctx):
            ctx.ensure_object(Variables).in_use.append(str(self.envvar))
        # Click would split a repeatable flag's variable at spaces, which a stop string may hold.
        return [value] if value and self.multiple else super().value_from_envvar(ctx)

    def get_error_hint(self, ctx: click.Context | None) -> str:
        if ctx and self.name and ctx.get_parameter_source(self.name) is ParameterSource.ENVIRONMENT:
            return f"{self.envvar} (from {ctx.ensure_object(Variables).place(str(self.envvar))})"
        return super().get_error_hint(ctx)


class Group:
    """A decorator that adds several options, and can pick their values out again."""

    def __init__(self, *members: Callable[[Any], Any]) -> None:
        self._members = members

    def __call__(self, command: Command) -> Command:
        for member in reversed(self._members):
            command = member(command)
        return command

    def pick(self, values: dict[str, Any]) -> dict[str, Any]:
        """Those of a command's values that are this group's, and are set."""
        names = [str(p.name) for p in click.command()(self(lambda: None)).params]
        given = {name: values[name] for name in names if values[name] not in (None, ())}
        beaten = set(_outranked(given))
        return {name: value for name, value in given.items() if name not in beaten}


def on_command_line(name: str) -> bool:
    return _source(name) is ParameterSource.COMMANDLINE


def left_out(name: str) -> bool:
    return _source(name) is ParameterSource.DEFAULT


def _source(name: str) -> ParameterSource | None:
    return click.get_current_context().get_parameter_source(name)


def _outranked(given: dict[str, Any]) -> Iterator[str]:
    for flag in filter(on_command_line, given):
        covered = _COVERS.get(flag, ())
        yield from (name for name in covered if _source(name) is ParameterSource.ENVIRONMENT)
