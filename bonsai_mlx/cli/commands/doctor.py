"""`bonsai-mlx doctor`: describe this machine and check its kernels."""

import click

from bonsai_mlx.base.errors import BonsaiError
from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.terminal import console


@click.command("doctor")
@options.as_json
def command(as_json: bool) -> None:
    """Describe this machine, and check every kernel on it.

    The output is a report to paste into a bug. It exits with 1 if a check fails.
    """
    from bonsai_mlx.diagnostics.doctor import checks, facts

    found, results = facts(), []
    if not as_json:
        console.write_table(found.items())
        console.write("")
    for check in checks():
        results.append(check)
        if not as_json:
            verdict = {True: "ok", False: "FAILED", None: "note"}[check.ok]
            console.write(f"{verdict:<8}{check.name:<28}{check.detail}".rstrip())
    failed = [check.name for check in results if check.ok is False]
    if as_json:
        console.write_json({"ok": not failed, "machine": found, "checks": results})
    if failed:
        raise BonsaiError(f"These checks failed: {'; '.join(failed)}.")
