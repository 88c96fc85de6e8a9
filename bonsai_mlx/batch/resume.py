"""What a rerun does with each answer of an earlier run: keep it, set it aside, or refuse to run."""

import json
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bonsai_mlx.batch.journal import id_of, labelled, usage_of
from bonsai_mlx.batch.provenance import SettingsChange
from bonsai_mlx.batch.requests import BatchRequest
from bonsai_mlx.protocols.request import Json

# Besides the input hash, what a row and an answer must agree on in each round of matching,
# strictest first. Rows that ask the same thing thus each keep their own answer.
_MATCH_KEYS: list[Callable[[Any, Json], object]] = [
    lambda row_id, carried: [row_id, carried],
    lambda row_id, carried: carried or [row_id],
    lambda row_id, carried: row_id,
    lambda row_id, carried: None,
]


@dataclass
class ResumePlan:
    """Which earlier answers a rerun keeps and sets aside, and its reasons not to run."""

    kept: dict[int, Json] = field(default_factory=dict)  # By the index of the request.
    set_aside: list[Json] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)  # What only --force overrules.


def plan_rerun(requests: list[BatchRequest], earlier: list[Json], settings: Json) -> ResumePlan:
    """Decide what to do with each earlier record. Errors are dropped, so their rows run again."""
    matched, unmatched = _match(requests, [record for record in earlier if not record.get("error")])
    plan, conflicts = ResumePlan(set_aside=list(unmatched)), dict[str, None]()
    for index, record in matched.items():
        then = record.get("settings") or settings  # Release 0.1.0 recorded none.
        change = SettingsChange(then, settings, requests[index].options, usage_of(record))
        conflicts |= dict.fromkeys(change.conflicts())
        if change.raises_the_limit():
            plan.set_aside.append(record)
        else:
            plan.kept[index] = labelled(record, requests[index])
    if conflicts:
        plan.objections.append(
            f"It has answers from other settings: {'; '.join(conflicts)}. "
            "--force keeps them, and answers the other rows with the new settings."
        )
    unanswered = [request for index, request in enumerate(requests) if index not in matched]
    if len(unmatched) > len(matched) or not _could_be_edits(unmatched, unanswered):
        plan.objections.append(
            f"It is not an earlier run of this input: no row asks for {len(unmatched):,} of its "
            f"{len(unmatched) + len(matched):,} answers. If you meant to change the rows or "
            "--template, --force moves those answers to another file and goes on."
        )
    return plan


def _match(requests: list[BatchRequest], answers: list[Json]) -> tuple[dict[int, Json], list[Json]]:
    """Give requests, by index, the answers to what they ask. Also return the answers left over."""
    matched: dict[int, Json] = {}
    free = dict(enumerate(answers))
    for match_key in _MATCH_KEYS:
        if not free:
            break
        queues: defaultdict[tuple[str | None, str], deque[int]] = defaultdict(deque)
        for place, record in free.items():
            key = json.dumps(match_key(id_of(record), record.get("input", {})))
            queues[record["input_hash"], key].append(place)
        for index, request in enumerate(requests):
            if index in matched:
                continue
            key = json.dumps(match_key(request.id, request.carried))
            queue = queues.get((request.input_hash, key)) or queues.get((request.line_hash, key))
            if queue:
                matched[index] = free.pop(queue.popleft())
    return matched, list(free.values())


def _could_be_edits(answers: list[Json], unanswered: list[BatchRequest]) -> bool:
    """Whether each answer has a row to take its place: the one with its id, or any with no id."""
    ids = {json.dumps(request.own_id) for request in unanswered}
    removed = sum(json.dumps(id_of(record)) not in ids for record in answers)
    return removed <= sum(request.own_id is None for request in unanswered)
