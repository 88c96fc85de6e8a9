"""The `bonsai-mlx` command, and the one place where errors become messages and exit codes."""

import sys

try:  # These take most of the start, so an early Ctrl-C lands here.
    import os
    import signal
    from collections.abc import Sequence
    from typing import Any, NoReturn

    import click

    from bonsai_mlx.base.errors import BonsaiError
    from bonsai_mlx.cli.flags.variables import Variables
    from bonsai_mlx.cli.group import cli
    from bonsai_mlx.cli.terminal import console
except KeyboardInterrupt:
    print("Interrupted.", file=sys.stderr)
    sys.exit(130)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    variables = Variables()
    try:
        _set_up()
        cli.main(arguments, prog_name="bonsai-mlx", standalone_mode=False, obj=variables)
    except click.ClickException as error:
        error.show()
        if error.message.startswith("Got unexpected extra"):
            console.note("A model goes after -m, and a prompt of several words goes in quotes.")
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        console.note("Interrupted.")
        sys.exit(130)
    except BonsaiError as error:
        _fail("\n".join([str(error), *variables.behind(str(error))]))
    except MemoryError:
        _fail("Out of memory. Use a smaller model or --context.")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or a failed write would fail again at exit.
        _fail(f"{error.filename or 'Cannot write the output'}: {error.strerror or error}.")
    sys.exit(0)


def _set_up() -> None:
    console.set_up()
    if not sys.stdout:
        _fail("Cannot write the output: standard output is closed.")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would spin beside ours.
    for name in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(name) is signal.SIG_DFL:
            signal.signal(name, _unwind)


def _fail(message: str) -> NoReturn:
    console.note(f"Error: {message}")
    sys.exit(1)


def _unwind(number: int, _: Any) -> NoReturn:
    """Leave by an exception, so that a partial file is removed on the way."""
    sys.exit(128 + number)
