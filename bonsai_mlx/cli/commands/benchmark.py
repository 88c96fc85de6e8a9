"""`bonsai-mlx benchmark`: measure speed and memory."""

import gc
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from bonsai_mlx.base.files import format_size
from bonsai_mlx.cli.flags import completion, options
from bonsai_mlx.cli.flags.settings import on_command_line, setting
from bonsai_mlx.cli.terminal import console

if TYPE_CHECKING:
    from bonsai_mlx.backends.state import Precision
    from bonsai_mlx.engine.engine import Engine

SHAPES = ("1.7b", "4b", "8b", "27b", "2-2b", "2-4b", "2-9b", "2-27b")
_COUNT: dict[str, Any] = {"type": click.IntRange(0), "metavar": "N"}
# The table's name for each key of a result, to be filled in with the flags' values.
_LABELS = {
    "backend": "",
    "prefill_tps": "prefill {prefill}, tokens/s",
    "decode_tps": "decode {decode}, tokens/s",
    "prefill_tps_at_depth": "prefill at depth {depth}",
    "decode_tps_at_depth": "decode at depth {depth}",
    "batch_tps": "decode {batch} together",
    "first_token_ms": "first token, ms",
    "first_turn_ms": "first turn of {turn}, ms",
    "second_turn_ms": "second turn, ms",
    "peak_memory": "peak memory",
    "decode_gb_per_s": "decode reads, GB/s",
    "read_gb_per_s": "a plain read, GB/s",
    "bandwidth_share": "share of bandwidth",
}


@click.command("benchmark")
@options.for_comparing
@click.option("--shape", type=click.Choice(SHAPES), help="Random weights; no download.")
@click.option(
    "--weights", type=click.Choice(["ternary", "1-bit"]), default="ternary", help="For --shape."
)
@setting(
    "--backend",
    multiple=True,
    metavar="NAME",
    shell_complete=completion.backends,
    help="Repeat it, or use commas, to compare.",
)
@click.option("-p", "--prefill", default=512, help="Prompt tokens; 0 skips it.", **_COUNT)
@click.option("-n", "--decode", default=128, help="Generated tokens; 0 skips it.", **_COUNT)
@click.option("-d", "--depth", default=0, help="Measure after this many tokens too.", **_COUNT)
@click.option("--batch", default=0, help="Decode this many requests together too.", **_COUNT)
@click.option("--turn", default=0, help="Time a second turn after a prompt this long.", **_COUNT)
@click.option(
    "--steps",
    type=click.IntRange(0, 128),
    default=0,
    metavar="N",
    help="Time single steps of 1 to N tokens.",
)
@click.option("--sampled", is_flag=True, help="Sample with the defaults instead of greedily.")
@click.option("-r", "--repeats", type=click.IntRange(1), default=3, metavar="N")
@options.as_json
def command(
    shape: str | None, weights: str, backend: tuple[str, ...], as_json: bool, **given: Any
) -> None:
    """Measure speed, memory and the share of the bandwidth.

    Each figure is a median, with the lowest and highest in brackets. Drafts are off.
    """
    if on_command_line("model" if shape else "weights"):
        raise click.UsageError("Give either --model, or --shape with its --weights.")
    from bonsai_mlx.base import machine
    from bonsai_mlx.diagnostics.benchmark import bandwidth, bytes_per_token
    from bonsai_mlx.engine.loading.startup import open_model, start_engine
    from bonsai_mlx.formats.matrix import QuantType
    from bonsai_mlx.models.loading.synthetic import published_checkpoint

    loading = replace(options.load_settings(options.for_comparing.pick(given)), draft="off")
    threads = machine.thread_count(loading.threads)
    names = options.backend_list(backend) or ["auto"]
    if shape:
        qtype = QuantType.BINARY if weights == "1-bit" else QuantType.TERNARY
        checkpoint = published_checkpoint(f"random {weights} {shape}", shape, qtype)
    else:
        checkpoint = open_model(loading)

    results = []
    # The CPU goes first, because a process's peak memory cannot be reset.
    for name in sorted(names, key=lambda name: not name.startswith("cpu")):
        console.note(f"Measuring {checkpoint.name} on {name}", dim=True)
        settings = replace(loading, backend=name)
        results.append(_measure(start_engine(checkpoint, settings), loading.precisions[0], given))
        gc.collect()
    size = bytes_per_token(checkpoint)  # Only once every peak is known, since reads take memory.
    for result in results:
        if "decode_tps" in result:
            result["decode_gb_per_s"] = result["decode_tps"].median * size / 1e9
        result["read_gb_per_s"] = bandwidth(result["backend"], threads, size) / 1e9
        if "decode_gb_per_s" in result:
            result["bandwidth_share"] = result["decode_gb_per_s"] / result["read_gb_per_s"]

    summary = {"model": checkpoint.name, "processor": machine.processor(), "threads": threads}
    if as_json:
        console.write_json(summary | {"results": results})
    else:
        console.write("{model} on {processor}, {threads} threads\n".format(**summary))
        console.write_table(row for key in results[0] for row in _rows(key, results, given))


def _measure(engine: "Engine", precision: "Precision", given: dict[str, Any]) -> dict[str, Any]:
    from bonsai_mlx.diagnostics.benchmark import Benchmark

    bench = Benchmark(engine, given["repeats"], sampled=given["sampled"])
    result: dict[str, Any] = {"backend": engine.network.backend.name}
    for depth in sorted({0, given["depth"]}):
        suffix = "_at_depth" if depth else ""
        for name, measure in (("prefill", bench.prefill), ("decode", bench.decode)):
            if given[name]:
                result[f"{name}_tps{suffix}"] = measure(given[name], depth)
    if given["batch"]:
        result["batch_tps"] = bench.batch(given["decode"] or 32, given["batch"])
    result["first_token_ms"] = bench.first_token()
    if given["turn"]:
        result["first_turn_ms"], result["second_turn_ms"] = bench.turns(given["turn"])
    result["peak_memory"] = bench.peak_memory()
    if given["steps"]:
        result["step_ms"] = bench.steps(given["steps"], precision)
    return result


def _rows(key: str, results: list[dict[str, Any]], given: dict[str, Any]) -> list[list[str]]:
    """Return the table's rows for one key, with a column for each backend."""
    if key == "step_ms":
        sizes = enumerate(zip(*(result[key] for result in results), strict=True), 1)
        return [[f"step of {n}, ms", *(_cell(key, ms) for ms in times)] for n, times in sizes]
    return [[_LABELS[key].format(**given), *(_cell(key, result[key]) for result in results)]]


def _cell(key: str, value: Any) -> str:
    if key == "peak_memory":
        return format_size(value)
    if isinstance(value, float):
        return f"{value:.0%}" if key == "bandwidth_share" else f"{value:,.1f}"
    return str(value)
