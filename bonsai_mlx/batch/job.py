"""A job from start to end: resume its output, answer what is left, and count the results."""

import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bonsai_mlx.base.errors import InputError
from bonsai_mlx.batch.answers import Outcome
from bonsai_mlx.batch.journal import Journal, new_record, usage_of
from bonsai_mlx.batch.requests import BatchRequest
from bonsai_mlx.batch.resume import plan_rerun
from bonsai_mlx.batch.tables import is_json
from bonsai_mlx.engine.option_declarations import OUTPUT_FORMS
from bonsai_mlx.protocols.request import Json

log = logging.getLogger(__name__)


@dataclass
class JobCounts:
    """The summary of a job, which `batch --json` prints."""

    requests: int
    resumed: int  # Requests that an earlier run had answered.
    errors: int = 0
    truncated: int = 0  # Replies that a token limit cut.


class Failure(NamedTuple):
    """A row that got no usable answer, by its line in the input."""

    line: int
    reason: str


def run_job(
    requests: list[BatchRequest],
    output: Journal,
    settings: Json,
    answer: Callable[[list[BatchRequest]], Iterable[Outcome]],
    progress: Callable[[int, int], None],
    *,
    force: bool,
) -> tuple[JobCounts, list[Failure]]:
    """Leave one record for each request, in order. Return the counts, and the failures.

    Answers are appended as they come, so the output is in order only once the job is done.
    """
    plan = plan_rerun(requests, output.read(), settings)
    if plan.objections and not force:
        remedy = "To answer every row anew, choose another output file."
        raise InputError("\n".join([f"Cannot resume {output.path}.", *plan.objections, remedy]))
    kept = sorted(plan.kept)
    left = [index for index in range(len(requests)) if index not in plan.kept]
    outcomes = iter(answer([requests[index] for index in left]) if left else ())
    first = list(itertools.islice(outcomes, 1))  # A model that cannot load must change no file.
    _set_aside(plan.set_aside, output.path)
    output.rewrite(plan.kept[index] for index in kept)

    counts, failures = JobCounts(len(requests), len(kept)), list[Failure]()
    for index, record in plan.kept.items():
        _count(requests[index], record, counts, failures)
    answered = zip(left, itertools.chain(first, outcomes), strict=True)
    for done, (index, outcome) in enumerate(answered, len(kept) + 1):
        record = new_record(requests[index], outcome, settings)
        output.append(record)
        _count(requests[index], record, counts, failures)
        progress(done, len(requests))
    if kept and left and kept[-1] > left[0]:
        records = dict(zip(kept + left, output.read(), strict=True))
        output.rewrite(records[index] for index in range(len(requests)))
    return counts, failures


def _set_aside(answers: list[Json], out: Path) -> None:
    """Append earlier answers that no longer apply to the archive beside the output."""
    if answers:
        with Journal(out.with_name(f"{out.name}.old"), out.stat().st_mode & 0o777) as archive:
            archive.rewrite([*archive.read(), *answers])
        log.info("Moved %d earlier answer(s) to %s.", len(answers), archive.path)


def _count(request: BatchRequest, record: Json, counts: JobCounts, failures: list[Failure]) -> None:
    """Add a record to the counts, and to the failures if it holds no usable answer."""
    # A row's own constraint replaces that of the flags.
    options = request.options if _is_constrained(request.options) else record.get("settings", {})
    if error := record.get("error"):
        counts.errors += 1
        failures.append(Failure(request.row.line, error["message"]))
    elif usage_of(record).truncated:
        counts.truncated += 1
        if _is_constrained(options):
            reason = "The reply was cut before it fit its form. Raise --max-tokens or --context."
            failures.append(Failure(request.row.line, reason))
    elif record.get("stop") and "schema" in options and not is_json(record["text"]):
        reason = f"The stop string {record['stop']!r} cut the reply before it fit its schema."
        failures.append(Failure(request.row.line, reason))


def _is_constrained(options: Json) -> bool:
    """Whether a schema, regex or grammar constrains the reply, by our option or an API's field."""
    match options:
        case (
            {"response_format": {"type": kind}}
            | {"output_format": {"type": kind}}
            | {"text": {"format": {"type": kind}}}
            | {"output_config": {"format": {"type": kind}}}
        ) if kind != "text":
            return True
    return any(name in options for name in OUTPUT_FORMS)
