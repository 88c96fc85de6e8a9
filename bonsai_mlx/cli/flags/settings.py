"""Flags, groups of flags, and settings: the flags that a BONSAI_* variable can stand in for."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from bonsai_mlx.base.errors import blame
from bonsai_mlx.cli.flags.variables import PREFIX, Variables
from bonsai_mlx.engine.option_declarations import OVERRIDES

Command = TypeVar("Command", bound=Callable[..., Any])

# A flag on the command line beats its own variable, and also the variables of these settings.
_OVERRIDES = OVERRIDES | {"raw": ("system", "think")}


class Flag:
    """A `click.option` decorator that knows the keyword under which a command gets its value."""

    def __init__(self, *names: str, **details: Any) -> None:
        self.keywords = [name for name in names if name.isidentifier()] or [_long_name(names)]
        self._decorator = click.option(*names, **details)

    def __call__(self, command: Command) -> Command:
        return self._decorator(command)


class Group:
    """A decorator that adds several flags to a command, and can pick their values out again."""

    def __init__(self, *members: "Flag | Group") -> None:
        self._members = members
        self.keywords: list[str] = [keyword for member in members for keyword in member.keywords]

    def __call__(self, command: Command) -> Command:
        for member in reversed(self._members):
            command = member(command)
        return command

    def pick(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return this group's values that are set, without the variables that a flag overrides."""
        given = {name: values[name] for name in self.keywords if values[name] not in (None, ())}
        for flag in filter(on_command_line, list(given)):
            for name in _OVERRIDES.get(flag, ()):
                if _source(name) is ParameterSource.ENVIRONMENT:
                    given.pop(name, None)
        return given


def setting(*names: str, **details: Any) -> Flag:
    """Make a flag with a variable, such as BONSAI_TOP_K for --top-k. Unset, its value is None."""
    defaults = {"envvar": PREFIX + _long_name(names).upper(), "default": None}
    return Flag(*names, cls=_SettingOption, **(defaults | details))


class _SettingOption(click.Option):
    """An option that also reads the .env, and lets an error say where its value was set."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        from_file = ctx.ensure_object(Variables).from_file
        return from_file.get(str(self.envvar)) or super().resolve_envvar_value(ctx)

    def value_from_envvar(self, ctx: click.Context) -> Any:
        if value := self.resolve_envvar_value(ctx):
            ctx.ensure_object(Variables).in_use[self.name] = str(self.envvar)
        # Click would split a repeatable flag's variable at spaces, which a stop string may hold.
        return [value] if value and self.multiple else super().value_from_envvar(ctx)

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        with blame(self.name):  # A type may read a file, as that of --grammar does.
            return super().type_cast_value(ctx, value)

    def get_error_hint(self, ctx: click.Context | None) -> str:
        if ctx and ctx.get_parameter_source(self.name) is ParameterSource.ENVIRONMENT:
            return f"{self.envvar} (from {ctx.ensure_object(Variables).origin(str(self.envvar))})"
        return super().get_error_hint(ctx)


def on_command_line(name: str) -> bool:
    return _source(name) is ParameterSource.COMMANDLINE


def left_out(name: str) -> bool:
    """Whether neither a flag nor a variable gave this parameter."""
    return _source(name) is ParameterSource.DEFAULT


def _source(name: str) -> ParameterSource | None:
    return click.get_current_context().get_parameter_source(name)


def _long_name(names: tuple[str, ...]) -> str:
    """Return the first long flag as a Python name: "top_k" for --top-k."""
    flag = next(name for name in names if name.startswith("--"))
    return flag.partition("/")[0].removeprefix("--").replace("-", "_")
