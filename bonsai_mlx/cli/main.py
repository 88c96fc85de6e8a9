"""The `bonsai-mlx` command, and the one place where errors become messages and exit codes."""

import sys

try:  # These imports take most of the start-up time, so an early Ctrl-C lands here.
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
        at_fault = [name for option, name in variables.in_use.items() if option in error.options]
        origins = [f"{name} is set in {variables.origin(name)}." for name in at_fault]
        _fail("\n".join([str(error), *origins]))
    except MemoryError:
        _fail("Out of memory. Use a smaller model or --context.")
    except OSError as error:
        # Python flushes stdout at exit, where a write that has failed would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        _fail(f"{error.filename or 'Cannot write the output'}: {error.strerror or error}.")
    sys.exit(0)


def _set_up() -> None:
    console.set_up()
    if not sys.stdout:
        _fail("Cannot write the output: standard output is closed.")
    # OpenBLAS's idle threads would spin beside those of our own kernels.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(name) is signal.SIG_DFL:
            signal.signal(name, _unwind)


def _fail(message: str) -> NoReturn:
    console.note(f"Error: {message}")
    sys.exit(1)


def _unwind(number: int, _: Any) -> NoReturn:
    """Turn a signal into SystemExit, so that partial files are removed on the way out."""
    sys.exit(128 + number)
