"""`bonsai-mlx pull`: download a model."""

from pathlib import Path

import click

from bonsai_mlx.cli.flags import completion, options
from bonsai_mlx.cli.terminal import console


@click.command("pull")
@click.argument("model", shell_complete=completion.any_models)
@click.option("--update", is_flag=True, help="Fetch what has changed since it was downloaded.")
@click.option("--vision", is_flag=True, help="Fetch its vision tower now, not at the first image.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    metavar="DIR",
    help="Also copy it here as plain files, for a machine with no network.",
)
@options.as_json
def command(model: str, update: bool, vision: bool, out: Path | None, as_json: bool) -> None:
    """Download a model, and print where it is.

    MODEL is a short name that `list` shows, OWNER/REPO, OWNER/REPO:Q2_0, OWNER/REPO/FILE.gguf or
    a URL on the Hub.
    """
    from bonsai_mlx.formats.tower_names import is_tower
    from bonsai_mlx.hub import repos, sources
    from bonsai_mlx.hub.address import address_of

    address = None if sources.on_disk(model) else address_of(model)
    if address and is_tower(address.file or ""):
        raise click.UsageError(f"{model} is a vision tower. Pull its model with --vision.")
    if out and not address:
        raise click.UsageError(f"--out is for a model on the Hub, which {model} is not.")
    updated = False
    if address and update:
        from bonsai_mlx.diagnostics.trial import try_model
        from bonsai_mlx.hub.update import update_model

        latest, updated = update_model(address, _check_supported, try_model)
        path = _opened(latest)
        console.note(f"{model} is {'now' if updated else 'already'} up to date.")
    elif update:
        raise click.UsageError(f"--update is for a model on the Hub, which {model} is not.")
    else:
        path = _opened(repos.fetch_model(address, _check_supported) if address else model)
    mmproj = _tower(model, path) if vision else None
    if address and out:
        from bonsai_mlx.hub.export import export

        path, mmproj = export(address, mmproj, out.expanduser())
    if as_json:
        console.write_json({"model": model, "path": path, "updated": updated, "mmproj": mmproj})
    else:
        if mmproj:
            console.note(f"Its vision tower is in {mmproj}.")
        console.write(str(path))


def _check_supported(folder: Path) -> None:
    """Refuse an unsupported language model by its settings, before its weights are fetched."""
    from bonsai_mlx.hub.sources import is_image
    from bonsai_mlx.models.loading.opening import check_supported

    if not is_image(folder):
        check_supported(folder)


def _tower(model: str, path: Path) -> Path:
    """Fetch and open the vision tower of a model that is now at `path`, and return its own path."""
    from bonsai_mlx.models.loading.opening import open_checkpoint
    from bonsai_mlx.models.loading.vision import open_vision

    return open_vision(model, open_checkpoint(path), None).path


def _opened(model: Path | str) -> Path:
    """Open the model and return its path, so that an unusable file is noticed now."""
    from bonsai_mlx.hub.sources import is_image, locate_pack
    from bonsai_mlx.models.loading.opening import open_checkpoint

    return locate_pack(model) if is_image(model) else open_checkpoint(model).path
