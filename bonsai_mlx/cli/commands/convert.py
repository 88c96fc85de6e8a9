"""`bonsai-mlx convert`: write a model as a GGUF."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.base.files import format_size
from bonsai_mlx.cli.flags import completion, options
from bonsai_mlx.cli.terminal import console

if TYPE_CHECKING:
    from bonsai_mlx.convert import Report


@click.command("convert")
@click.argument("paths", metavar="SOURCE OUT", nargs=-1, shell_complete=options.PATH.shell_complete)
@click.option(
    "--quant",
    required=True,
    metavar="TARGET",
    shell_complete=completion.targets,
    help="One of the targets above.",
)
@click.option(
    "--from",
    "source",
    metavar="SOURCE",
    shell_complete=completion.models,
    help="The source, as a flag.",
)
@click.option(
    "--to",
    "out",
    metavar="OUT",
    shell_complete=options.PATH.shell_complete,
    help="The output, as a flag.",
)
@click.option("--onnx", is_flag=True, expose_value=False, help="Not needed: ONNX is recognized.")
@click.option(
    "--lossy",
    is_flag=True,
    help="Round weights that are not 1-bit or ternary, and drop a pooling that GGUF lacks.",
)
@click.option("-f", "--force", is_flag=True, help="Replace OUT and its mmproj if they exist.")
@options.repairs
@options.as_json
def command(
    paths: tuple[str, ...],
    source: str | None,
    out: str | None,
    quant: str,
    lossy: bool,
    force: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Write a model as a GGUF. The 1-bit and ternary targets keep its weights exactly.

    \b
    q1_0_g128   1-bit; llama.cpp opens it too
    tq2_0_g128  ternary, in OxiBonsai's layout
    pq2_0       ternary, in PrismML's layout
    ptq1_0      ternary, in PrismML's smallest layout: 1.75 bits
    q2_0        ternary, in llama.cpp's layout
    q8_0, q4_0  rounded, for ordinary models

    A vision tower goes into a second file, OUT-mmproj-Q8_0.gguf.
    """
    ends = [end for end in (source, *paths, out) if end is not None]
    if len(ends) != 2:
        raise click.UsageError("Give one source and one output file.")
    from bonsai_mlx.convert import convert

    with console.progress("Converting") as progress:
        repairs = options.repairs.pick(given)
        report = convert(
            ends[0], ends[1], quant.lower(), lossy=lossy, force=force, progress=progress, **repairs
        )
    if as_json:
        console.write_json(report)
    else:
        console.write_table(_rows(report))


def _rows(report: "Report") -> Iterator[tuple[str, str]]:
    weights = "kept as read" if report.approximated else "kept exactly"
    if report.uneven_groups:
        weights = (
            f"kept; {report.uneven_groups:,} slightly uneven groups took their larger magnitude"
        )
    if report.rounded:
        name, error = max(report.rounded.items(), key=lambda item: item[1])
        weights = f"{len(report.rounded)} matrices rounded, by up to {error:.1%} (RMS, in {name})"
    kept = ", ".join(report.kept) if len(report.kept) < 4 else f"{len(report.kept)} matrices"
    yield "Wrote", f"{report.path} ({report.quant}, {report.tensors} tensors)"
    yield "Size", f"{format_size(report.size)}, {report.bits_per_weight:.2f} bits per weight"
    if report.approximated:
        yield "On reading", str(report.approximated)
    yield "Weights", weights
    if kept:
        yield "Left as stored", kept
    if report.mmproj:
        yield "Vision tower", f"{report.mmproj} ({format_size(report.mmproj.stat().st_size)})"
    yield "Opens in", ", ".join(report.engines)
