"""The flags of the commands that make pictures."""

import os
from typing import Any

import click

from bonsai_mlx.cli.flags import completion, options
from bonsai_mlx.cli.flags.settings import Flag, Group, setting
from bonsai_mlx.hub import DEFAULT_IMAGE_MODEL


def _default_model() -> str:
    """Use BONSAI_MODEL only if it names an image model: most often it names a language model."""
    from bonsai_mlx.hub.sources import is_image

    model = os.environ.get("BONSAI_MODEL")
    return model if model and (model == "demo" or is_image(model)) else DEFAULT_IMAGE_MODEL


exact = setting(
    "--exact", is_flag=True, help="Make up for int8 rounding in pictures, in twice the time."
)
loading = Group(
    setting(
        "-m",
        "--model",
        envvar="BONSAI_IMAGE_MODEL",
        metavar="MODEL",
        shell_complete=completion.image_models,
        default=_default_model,
        show_default=False,
        help="image-ternary (the default), image-1bit, a Hub repo, a folder, or demo (noise).",
    ),
    setting(
        "--backend",
        metavar="NAME",
        shell_complete=completion.backends,
        help="auto (the default), metal, mlx, cpu, cpu:TIER or reference.",
    ),
    options.models_dir,
    options.threads,
    exact,
    Flag("--cpu-te", "cpu_encoder", is_flag=True, help="Encode the prompt on the CPU."),
)
request = Group(
    setting("--seed", type=int, metavar="N", help="[default: a new one for each picture]"),
    Flag("--steps", type=int, metavar="N", help="[default: 4]"),
    Flag("--width", type=int, metavar="N", help="A multiple of 16.  [default: 512]"),
    Flag("--height", type=int, metavar="N", help="A multiple of 16.  [default: 512]"),
    Flag("--size", metavar="WxH", help="Both at once; one number makes a square."),
)
_out = Flag(
    "-o",
    "--out",
    "--output",
    type=click.Path(readable=False),
    metavar="PATH",
    help="A .png, .jpg or .webp file, or a folder.  [default: bonsai-SEED.png]",
)
_viewer = Flag("--open", "in_viewer", is_flag=True, help="Open it in the system's viewer.")
all_flags = Group(_out, request, loading, _viewer)


def request_keywords(given: dict[str, Any]) -> dict[str, int]:
    """Return the `request` flags as keywords of `ImageModel.generate`, which has no `size`."""
    from bonsai_mlx.image.request import parse_size

    picked = request.pick(given)
    if "size" not in picked:
        return picked
    if picked.keys() & {"width", "height"}:
        raise click.UsageError("Give --size, or --width and --height, but not both.")
    return parse_size(picked.pop("size")) | picked
