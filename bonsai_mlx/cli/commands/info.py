"""`bonsai-mlx info`: describe a model."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.base.files import format_size
from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.flags.arguments import model_argument, with_model
from bonsai_mlx.cli.flags.settings import Group
from bonsai_mlx.cli.terminal import console

if TYPE_CHECKING:
    from bonsai_mlx.diagnostics.description import Description

_OPTIONS = Group(options.source, options.context, options.kv, options.flag("mmproj"))


@click.command("info")
@model_argument
@_OPTIONS
@options.as_json
def command(name: str | None, as_json: bool, **given: Any) -> None:
    """Describe a model, and say whether it fits this machine. Also `show`.

    A short name needs no download.
    """
    from bonsai_mlx.diagnostics.description import describe

    model = describe(options.load_settings(_OPTIONS.pick(with_model(name, given))))
    if as_json:
        console.write_json(model.as_json())
    else:
        console.write_table([*_file_rows(model), *_shape_rows(model), *_use_rows(model)])


def _file_rows(model: "Description") -> Iterator[tuple[str, str]]:
    zeros = "" if model.zero_share is None else f", {model.zero_share:.1%} zeros"
    yield "Model", model.name + ("" if model.path else " (not downloaded)")
    yield "Where", str(model.path or model.repo)
    yield "Layout", ", ".join(f"{layout} ({n} matrices)" for layout, n in model.layouts.items())
    bits = f"{model.bits_per_weight:.2f} bits each"
    yield "Weights", f"{model.weights:,}, {model.kind}, {bits}{zeros}"
    yield "Size", format_size(model.size)


def _shape_rows(model: "Description") -> Iterator[tuple[str, str]]:
    config = model.config
    widths = f"{config.hidden} wide, feed-forward {config.feed_forward}"
    yield "Shape", f"{config.architecture}, {config.layers} layers, {widths}"
    heads = f"{config.heads} heads of {config.head_dim}, {config.kv_heads} KV heads"
    yield "Attention", f"{heads}, {format_size(model.kv_bytes_per_token)} a token"
    if recurrence := config.state.recurrence:
        heads = f"{recurrence.key_heads} key and {recurrence.value_heads} value heads"
        state = f"{format_size(model.state_bytes)} of state for each sequence"
        yield "DeltaNet", f"{recurrence.layers} of the layers, {heads}, {state}"
        yield "Draft layer", "yes" if config.draft_layer else "no"
    if model.hadamard_block:
        yield "Rotation", f"Hadamard, in blocks of {model.hadamard_block}"
    yield "Vocabulary", f"{config.vocabulary:,}, {'tied' if config.tied else 'separate'} head"
    yarn = f", by YaRN x{config.yarn.factor:g}" if config.yarn else ""
    yield "Context", f"{config.context:,}{yarn}"


def _use_rows(model: "Description") -> Iterator[tuple[str, str]]:
    yield "Template", model.template
    if tower := model.vision:
        shape = f"{tower.blocks} blocks, {tower.width} wide"
        yield "Vision", f"{shape}, {format_size(tower.size)} from the first image on: {tower.path}"
    elif model.config.state.recurrence:
        yield "Vision", "no tower on this machine"
    yield "Opens in", ", ".join(model.engines)
    yield "Memory", f"{format_size(model.memory)} with a full context of {model.context:,}"
    longest = f"the longest context is {model.longest_context:,}"
    yield "Fits here", f"{'yes' if model.fits else 'no'}; {longest}"
    yield "CPU kernels", ", ".join(model.cpu_tiers) or "not compiled"
