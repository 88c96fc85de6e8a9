"""bonsai-mlx info"""

from typing import Any

import click

from bonsai_mlx.base.files import format_size
from bonsai_mlx.cli import completion, console, options

_OPTIONS = options.Group(options.source, options.context, options.kv)


@click.command()
@click.argument("name", metavar="[MODEL]", required=False, shell_complete=completion.models)
@_OPTIONS
@options.as_json
def info(name: str | None, as_json: bool, **given: Any) -> None:
    """Describe a model, and say whether it fits this machine. A short name needs no download."""
    if name and options.on_command_line("model"):
        raise click.UsageError("Give one model: as an argument, or with --model.")
    from bonsai_mlx.diagnostics.description import describe

    d = describe(options.load_settings(_OPTIONS.pick(given) | ({"model": name} if name else {})))
    if as_json:
        console.write_json(d)
        return
    c, yarn = d.config, d.config.yarn
    zeros = "" if d.zero_share is None else f", {d.zero_share:.1%} zeros"
    hybrid = []
    if recurrence := c.state.recurrence:
        heads = f"{recurrence.key_heads} key and {recurrence.value_heads} value heads"
        state = f"{format_size(d.state_bytes)} of state for each sequence"
        hybrid = [
            ("DeltaNet", f"{recurrence.layers} of the layers, {heads}, {state}"),
            ("Draft layer", "yes" if c.draft_layer else "no"),
        ]
    block, kv = d.hadamard_block, format_size(d.kv_bytes_per_token)
    console.write_table(
        [
            ("Model", d.name + ("" if d.path else " (not downloaded)")),
            ("Where", d.path or d.repo),
            ("Layout", ", ".join(f"{layout} ({n} matrices)" for layout, n in d.layouts.items())),
            ("Weights", f"{d.weights:,}, {d.kind}, {d.bits_per_weight:.2f} bits each{zeros}"),
            ("Size", format_size(d.size)),
            (
                "Shape",
                f"{c.architecture}, {c.layers} layers, {c.hidden} wide, "
                f"feed-forward {c.feed_forward}",
            ),
            ("Attention", f"{c.heads} heads of {c.head_dim}, {c.kv_heads} KV heads, {kv} a token"),
            *hybrid,
            *([("Rotation", f"Hadamard, in blocks of {block}")] if block else []),
            ("Vocabulary", f"{c.vocabulary:,}, {'tied' if c.tied else 'separate'} head"),
            ("Context", f"{c.context:,}" + (f", by YaRN x{yarn.factor:g}" if yarn else "")),
            ("Template", d.template),
            ("Opens in", ", ".join(d.engines)),
            ("Memory", f"{format_size(d.memory)} with a full context of {d.context:,}"),
            (
                "Fits here",
                f"{'yes' if d.fits else 'no'}; the longest context is {d.longest_context:,}",
            ),
            ("CPU kernels", ", ".join(d.cpu_tiers) or "not compiled"),
        ]
    )
