"""`bonsai-mlx batch`: answer a file of requests."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from bonsai_mlx.base.errors import BonsaiError, InputError, blame
from bonsai_mlx.cli.flags import options
from bonsai_mlx.cli.terminal import console


@click.command("batch")
@click.argument("source", metavar="IN", type=options.PATH)
@click.argument("out", metavar="OUT.jsonl", type=options.PATH)
@click.option(
    "--template",
    metavar="TEXT",
    help="The prompt, with {column} for each row's value. No column is then an option.",
)
@click.option("--force", is_flag=True, help="Resume with other settings, or with other rows.")
@options.model
@options.sampling
@click.option(
    "--ray",
    is_flag=False,
    flag_value="local",
    metavar="[ADDRESS]",
    help="Run on a Ray cluster; with no address, start one here.",
)
@click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="For --ray.  [default: one a node, or 2 here]",
)
@options.as_json
def command(
    source: Path,
    out: Path,
    template: str | None,
    force: bool,
    ray: str | None,
    workers: int | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Answer each row of a JSON Lines, JSON, CSV or TSV file.

    A row has a prompt or messages, and may have an id and sampling options, or is a line of
    OpenAI's batch format. Other columns are carried to the output. Run the command again to
    answer the rows that are left, failed or changed.
    """
    if workers and not ray:
        raise click.UsageError("--workers is for --ray.")
    from bonsai_mlx.batch import answers, cluster, job, journal, provenance, requests
    from bonsai_mlx.engine.loading.startup import load_engine

    for_model, for_replies = options.model.pick(given), options.sampling.pick(given)
    loading, defaults = options.load_settings(for_model), options.reply_options(for_replies)
    asked = requests.read_requests(source, template)
    if out.exists() and out.samefile(source):
        raise InputError(f"The output must be a file other than the input, not {out}.")

    def answer(left: list[requests.BatchRequest]) -> Iterable[answers.Outcome]:
        if ray:
            return cluster.answer_on_ray(left, ray, workers, loading, defaults)
        return answers.answer(load_engine(loading), left, defaults)

    with journal.Journal(out) as output:
        model = _model_files(for_model["model"], loading.model, remote=ray not in (None, "local"))
        settings = provenance.settings_of(for_model | for_replies, model)
        with console.progress("Answering") as progress:
            tally, failures = job.run_job(asked, output, settings, answer, progress, force=force)
    if as_json:
        console.write_json(tally)
    else:
        counts = {
            "Requests": tally.requests,
            "Done earlier": tally.resumed,
            "Errors": tally.errors,
            "Cut at the token limit": tally.truncated,
        }
        console.write_table([("Wrote", out), *((name, f"{n:,}") for name, n in counts.items())])
    if failures:
        first = min(failures, key=lambda failure: failure.line)
        raise BonsaiError(
            f"{len(failures):,} of {tally.requests:,} rows failed. Fix the cause, and run the "
            f"command again.\nThe first is in line {first.line:,}: {first.reason}"
        )


@blame("model")
def _model_files(named: str, loaded: object, *, remote: bool) -> Path | None:
    """Return the file or folder that identifies the model to a rerun, or None to use its name."""
    from bonsai_mlx.hub.sources import on_disk
    from bonsai_mlx.models.loading.opening import locate

    if named == "demo" or loaded != named:  # --draft mtp loads the same weights from another file.
        return None
    return on_disk(named) if remote else locate(named)
