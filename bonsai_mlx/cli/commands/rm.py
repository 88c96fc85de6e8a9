"""`bonsai-mlx rm`: delete a downloaded model."""

import click

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.base.files import format_size
from bonsai_mlx.cli.flags import completion, options
from bonsai_mlx.cli.terminal import console


@click.command("rm")
@click.argument(
    "models", metavar="MODEL...", nargs=-1, required=True, shell_complete=completion.downloads
)
@click.option("--force", is_flag=True, help="Delete it even if another program downloaded it.")
@options.as_json
def command(models: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Delete a model that bonsai-mlx downloaded.

    MODEL is a name that `list` shows. OWNER/REPO means all of that repo's models.
    """
    from bonsai_mlx.hub.address import address_of
    from bonsai_mlx.hub.library import remove

    addresses = {}
    for model in models:  # Find every typo before deleting anything.
        if not (address := address_of(model)):
            raise InputError(
                f"{model} is not a short name or a repo, and `rm` deletes only downloads. "
                "`bonsai-mlx list` shows them."
            )
        addresses[model] = address
    removals = {model: remove(address, force=force) for model, address in addresses.items()}
    if as_json:
        freed = sum(removal.freed for removal in removals.values())
        deleted = [path for removal in removals.values() for path in removal.deleted]
        kept = [path for removal in removals.values() for path in removal.kept]
        console.write_json({"freed": freed, "deleted": deleted, "kept": kept})

    problems = []
    for model, removal in removals.items():
        if removal.kept:
            names = ", ".join(sorted({path.name for path in removal.kept}))
            console.note(
                f"Kept {names}, which another program put in the shared cache. "
                f"To delete that too, run `bonsai-mlx rm --force {model}`."
            )
        if not removal.deleted and not removal.freed:
            absent = f"{model} is not downloaded. `bonsai-mlx list` shows what is."
            problems.append(f"Nothing of {model} was deleted." if removal.kept else absent)
        elif not as_json:
            what = f"part of {model}" if removal.kept else model
            console.write(f"Deleted {what}, which freed {format_size(removal.freed)}.")
    if problems:
        raise InputError(" ".join(problems))
