"""What a second run of a job keeps, answers and refuses."""

import hashlib
import json
import os
import random
import shutil

import pytest

from bonsai_mlx.batch import journal
from bonsai_mlx.hub import repos
from tests.batch.folders import records, solved, sums
from tests.checkpoints import ROOT

HELLO = [{"role": "user", "content": "What is 1 + 1?"}]
OPENAI = [
    {"custom_id": "chat", "body": {"messages": HELLO}},
    {"custom_id": "responses", "url": "/v1/responses", "body": {"input": HELLO}},
    {"custom_id": "messages", "url": "/v1/messages", "body": {"messages": HELLO}},
]


def test_one_failed_row_gives_exit_1_and_its_reason_until_it_is_corrected(job):
    rows = sums(1, 2, 3)
    job.write([rows[0] | {"top_k": -1}, rows[1], rows[2] | {"top_p": 2}])
    for _ in ("first", "again"):
        done = job.run()
        assert done.returncode == 1 and "2 of 3" in done.stderr and "line 1: top_k" in done.stderr
    answer = records(job.out)[1]
    assert job.write(rows).tally() == {"requests": 3, "resumed": 1, "errors": 0, "truncated": 0}
    assert job.column("text") == solved(1, 2, 3) and records(job.out)[1] == answer
    assert not job.archive.exists()


def test_rows_that_failed_for_a_small_context_are_answered_with_a_larger_one(job):
    job.write([{"prompt": "Hi " * 40}, *sums(1)])
    assert job.run("--context", 40).returncode == 1
    assert job.tally("--context", 200)["resumed"] == 1 and job.column("error") == [None, None]


def test_a_job_that_has_no_answers_takes_any_input_and_settings(job):
    job.write([{"question": "Hi"}]).run("--seed", 1)
    job.write(sums(1)).tally()
    assert job.column("text") == solved(1)


def test_an_edited_row_is_answered_again_and_its_old_answer_is_set_aside(job):
    job.write(rows := sums(1, 2, 3)).tally()
    job.out.chmod(0o600)
    before, rows[1]["prompt"] = records(job.out), "What is 5 + 1?"
    assert "out.jsonl.old" in job.write(rows).run().stderr
    assert job.column("text") == solved(1, 5, 3) and records(job.archive) == [before[1]]
    assert job.out.stat().st_mode == job.archive.stat().st_mode == 0o100600


def test_rows_that_are_moved_or_relabelled_keep_their_own_answers(job):
    rows = [{"prompt": "Hi", "customer": name} for name in "abc"]
    job.write(rows).tally("-n", 1)
    a, b, c = job.column("prompt_tps")  # No two answers share this.
    job.write([{"prompt": "Bye"}, rows[2], rows[1] | {"customer": "B"}, rows[0]]).tally("-n", 1)
    assert job.column("prompt_tps")[1:] == [c, b, a] and job.column("id") == [1, 2, 3, 4]
    assert job.column("input")[2] == {"customer": "B"}


@pytest.mark.parametrize(
    "rows",
    [
        sums(1, 3),
        sums(4, 5, 6),
        [row | {"prompt": "Hi"} for row in sums(1, 2, 3)],
        [{"prompt": "Hi"}, {"prompt": "Bye"}, {"prompt": "What is 1 + 1?"}],
    ],
    ids=["a row removed", "another file", "another file with these ids", "one row in common"],
)
def test_an_input_that_may_be_the_wrong_one_needs_force_and_costs_no_answer(job, rows):
    job.write(sums(1, 2, 3)).tally()
    assert "--force" in job.write(rows).refusal()
    assert job.tally("--force")["requests"] == len(records(job.out)) == len(rows)
    assert set(solved(1, 2, 3)) <= {r["text"] for r in records(job.out) + records(job.archive)}


def test_another_template_needs_force_and_then_answers_every_row(job):
    job.write([{"n": 1, "m": 3}]).tally("--template", "What is {n} + 1?")
    assert "--template" in job.refusal("--template", "What is {m} + 1?")
    job.tally("--template", "What is {m} + 1?", "--force")
    assert job.column("text") + [r["text"] for r in records(job.archive)] == solved(3, 1)


def test_other_settings_are_refused_by_name_unless_forced(job):
    job.write(sums(1)).tally("--system", "Be brief. " * 9)
    first = job.out.read_bytes()
    message = job.write(sums(1, 2)).refusal("--temp", 1)
    assert "--temperature was 0.0 and is now 1.0" in message and "is now not set" in message
    assert job.tally("--temp", 1, "--force")["resumed"] == 1
    assert job.out.read_bytes().startswith(first)
    assert [settings["temperature"] for settings in job.column("settings")] == [0, 1]


@pytest.mark.parametrize(
    "flags",
    [
        ["--context", 200],
        ["--context", 40],
        ["-n", 20],
        ["--backend", "cpu", "--kv", "f16", "--draft", "off", "--kv-memory", 50],
        ["--min-p", 0.1, "--preset", "greedy"],
        ["--seed", 7, "--top-p", 0.3],
        ["--temp", 1, "--top-k", 1],
    ],
    ids=lambda flags: f"{flags[0]} {flags[1]}",
)
def test_a_change_that_cannot_alter_a_finished_answer_needs_no_force(job, flags):
    job.write(sums(1)).tally("--context", 100)
    assert job.tally(*flags)["resumed"] == 1


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "temperature": 1, "top_k": 5},
        {"prompt": "Hi", "preset": "creative"},
        {"custom_id": "a", "body": {"messages": HELLO, "temperature": 1, "top_k": 5}},
        {"custom_id": "a", "body": {"messages": HELLO, "options": {"temperature": 1, "top_k": 5}}},
    ],
)
def test_a_row_with_its_own_sampling_depends_only_on_the_flags_that_it_leaves_open(job, row):
    job.write([row]).tally("-n", 2)
    assert job.tally("-n", 2, "--top-k", 1)["resumed"] == 1
    assert "--seed was not set" in job.refusal("-n", 2, "--seed", 7)


@pytest.mark.parametrize("row", [*sums(1), *OPENAI], ids=lambda row: row.get("custom_id", "plain"))
@pytest.mark.parametrize(("flag", "low"), [("--max-tokens", 3), ("--context", 25)])
def test_cut_replies_are_counted_and_a_higher_limit_answers_them_again(job, row, flag, low):
    job.write([row])
    for resumed in (0, 1):
        done = job.run(flag, low)
        counts = {"requests": 1, "resumed": resumed, "errors": 0, "truncated": 1}
        assert done.returncode == 0 and json.loads(done.stdout) == counts
    assert job.tally(flag, 100)["truncated"] == 0 and solved(1)[0] in job.out.read_text()
    assert len(records(job.archive)) == 1 and f"{flag} was 100" in job.refusal(flag, low)


def test_a_reply_cut_at_its_row_s_own_limit_stays_when_the_job_s_limits_rise(job):
    job.write([sums(1)[0] | {"max_tokens": 2}]).tally("-n", 2)
    assert job.tally("-n", 50, "--context", 200)["resumed"] == 1


def test_a_reply_that_is_cut_before_it_fits_its_schema_gives_exit_1(job):
    done = job.write([{"prompt": "Hi", "schema": {"const": "a long text"}}]).run("-n", 2)
    assert done.returncode == 1 and "--max-tokens" in done.stderr
    job.tally("-n", 50)
    assert job.column("text") == ['"a long text"']


@pytest.mark.parametrize(("stop", "code"), [("long", 1), ("short", 0)])
def test_a_stop_string_that_breaks_a_schema_s_json_gives_exit_1(job, stop, code):
    job.write([{"prompt": "Hi", "schema": {"const": "a long text"}, "stop": stop}])
    for _ in ("first", "again"):
        done = job.run()
        assert done.returncode == code and ("stop string 'long'" in done.stderr) == bool(code)


def test_a_model_is_known_by_all_its_bytes_and_not_by_its_name(job, monkeypatch):
    model = job.folder / "m.gguf"
    shutil.copy(ROOT / "tests/stored/q8_0.gguf", model)
    os.truncate(model, 2_000_000)
    job.write(sums(1)).tally("-m", "m.gguf", "-n", 1)
    assert "--model" in job.refusal("-n", 1)

    model = model.rename(job.folder / "renamed.gguf")
    monkeypatch.setattr(repos, "fetch_model", lambda *_, **__: model)
    for name in (model, "ternary-1.7b"):
        assert job.tally("-m", name, "-n", 1)["resumed"] == 1
    with model.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\1")
    for name in (model, "ternary-1.7b"):
        assert "--model" in job.refusal("-m", name, "-n", 1)


def test_the_model_that_a_body_names_does_not_hide_another_model(job):
    job.write([{"custom_id": "a", "body": {"model": "bonsai", "messages": HELLO}}]).tally()
    assert "--model" in job.refusal("-m", ROOT / "tests/stored/q8_0.gguf")


@pytest.mark.slow
def test_a_folder_s_template_is_part_of_its_model(job, folder):
    model = shutil.copytree(folder(), job.folder / "model")
    job.write(sums(1)).tally("-m", model, "-n", 1)
    (model / "notes.json").write_text("{}")
    assert job.tally("-m", model, "-n", 1)["resumed"] == 1
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "--model" in job.refusal("-m", model, "-n", 1)


def test_a_rerun_whose_model_cannot_load_changes_nothing(job):
    job.write(sums(1, 2)).tally()
    (job.folder / "m.gguf").write_text("not a model")
    assert "m.gguf" in job.write(sums(2, 3)).refusal("-m", "m.gguf", "--force")


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.rstrip(),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data + b'{"id": "q3", "inp',
        lambda data: data + b"\0" * 9,
    ],
    ids=["no last line end", "saved on Windows", "killed", "power lost"],
)
def test_an_output_that_was_saved_again_or_torn_keeps_its_answers(job, resave):
    job.write(sums(1, 2)).tally()
    job.out.write_bytes(resave(job.out.read_bytes()))
    assert job.write(sums(1, 2, 3)).tally()["resumed"] == 2
    assert job.column("text") == solved(1, 2, 3)


def test_the_one_answer_that_an_earlier_release_gave_to_an_array_is_kept_as_valid_json(job):
    first, last = '{"prompt": "What is 1 + 1?"},', '{"id": Infinity, "prompt": "Hi"}'
    outcomes = {"[": "error", first: "error", last: "text", "]": "error"}
    with job.out.open("w") as file:
        for line, field in outcomes.items():
            digest = hashlib.sha256(line.encode()).hexdigest()[:16]
            print(json.dumps({"id": float("inf"), "input_hash": digest, field: "old"}), file=file)
    assert job.write("\n".join(outcomes)).tally()["resumed"] == 1
    assert (job.column("id"), job.column("text")) == ([1, 2], [*solved(1), "old"])


def test_someone_else_s_file_is_not_taken_for_the_archive(job):
    job.write(sums(1, 2)).tally()
    job.archive.write_text("my notes")
    assert "out.jsonl.old" in job.write(sums(1)).refusal("--force")


def test_a_second_job_is_kept_out_even_after_the_output_is_rewritten(job, monkeypatch):
    job.write(sums(2)).tally()
    append, messages = journal.Journal.append, []

    def intrude(self, record):
        messages.append(job.refusal())
        append(self, record)

    monkeypatch.setattr(journal.Journal, "append", intrude)
    job.write(sums(1, 3)).tally("--force")
    assert len(messages) == 2 and all("Another job" in message for message in messages)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_answer_is_lost_whatever_the_edits_and_wherever_a_run_is_killed(job, seed, monkeypatch):
    """A kill leaves the files as they are between two writes, so each such state is resumed."""
    rng, states, seen = random.Random(seed), [], set()

    def files():
        return {path: path.read_bytes() for path in (job.out, job.archive) if path.exists()}

    def answers():
        return {r["prompt_tps"] for path in files() for r in records(path) if "text" in r}

    def watched(write):
        def watch(*arguments):
            write(*arguments)
            assert seen <= answers()
            seen.update(answers())
            states.append(files())

        return watch

    for name in ("append", "rewrite"):
        monkeypatch.setattr(journal.Journal, name, watched(getattr(journal.Journal, name)))
    for _ in range(12):
        numbers = rng.choices(range(6), k=rng.randint(1, 6))  # 0 stands for a row that fails.
        rows = [
            {"id": rng.choice([None, "a", "b"]), "prompt": n and f"What is {n} + 1?"}
            for n in numbers
        ]
        states.clear()
        job.write(rows).run("--force")
        assert job.column("text") == [solved(n)[0] if n else None for n in numbers]
        assert job.column("id") == [row["id"] or n for n, row in enumerate(rows, 1)]
        if states:
            job.archive.unlink(missing_ok=True)
            for path, data in rng.choice(states).items():
                path.write_bytes(data)
            seen.intersection_update(answers())
    assert len(seen) > 5
