import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from tests.batch.folders import records
from tests.checkpoints import ROOT
from tests.cli.inline import call
from tests.helpers import COMMAND
from tests.isolation import only_loopback
from tests.serving import eventually

PROMPTS = [f"What is {a} + {b}?" for a in range(1, 6) for b in range(1, 6)] * 4
SLOW = ["-m", "demo", "--backend", "cpu", "--temp", 0, "--ignore-eos", "-n", 200]


def hashes(path):
    return [(record["id"], record["logits_sha256"]) for record in records(path)]


@pytest.fixture(scope="module")
def long_job(tmp_path_factory, demo):
    path = tmp_path_factory.mktemp("job") / "in.jsonl"
    path.write_text(
        "".join(json.dumps({"id": n, "prompt": p}) + "\n" for n, p in enumerate(PROMPTS))
    )
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": 200, "fingerprint": True}
    solo = {prompt: demo.generate(prompt, **options).logits_sha256 for prompt in set(PROMPTS)}
    return path, [(n, solo[prompt]) for n, prompt in enumerate(PROMPTS)]


def started(*arguments, env=None):
    """Start a job, and return once it has written something."""
    process = subprocess.Popen([*COMMAND, "batch", *map(str, arguments)], env=env)
    while process.poll() is None and not (arguments[1].exists() and arguments[1].stat().st_size):
        time.sleep(0.005)
    return process


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_kind_of_line_gets_its_record_in_order(tmp_path, encoding):
    hello = [{"role": "user", "content": "What is 1 + 1?"}]
    lines = [
        {"id": "a", "prompt": "What is 2 + 2?"},
        {"id": "b", "messages": hello, "max_tokens": 2},
        "not json",
        {"id": "c", "prompt": "Hi", "temperature": -1},
        {
            "custom_id": "d",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {"messages": hello, "n": 2},
        },
        {"custom_id": "e", "url": "/v1/embeddings", "body": {}},
    ]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(
        "\r\n\r\n".join(x if x == "not json" else json.dumps(x) for x in lines).encode(encoding)
    )
    for resumed in (0, 3):
        tally = json.loads(call("batch", source, out, "-m", "demo", "--json").stdout)
        assert tally == {"requests": 6, "resumed": resumed, "errors": 3, "truncated": 1}
    a, b, bad, c, d, e = records(out)
    assert (a["id"], a["text"], b["finish_reason"]) == ("a", "2 + 2 = 4.", "length")
    assert (
        bad["error"]["line"] == 5
        and "temperature" in c["error"]["message"]
        and e["response"] is None
    )
    assert [choice["message"]["content"] for choice in d["response"]["body"]["choices"]] == [
        "1 + 1 = 2."
    ] * 2


@pytest.mark.slow
def test_a_killed_job_resumes_with_nothing_lost_or_repeated(long_job, tmp_path):
    (source, expected), out = long_job, tmp_path / "out.jsonl"
    with started(source, out, *SLOW) as process:
        process.kill()
    kept = out.read_bytes()
    assert 0 < kept.count(b"\n") < len(PROMPTS)
    out.write_bytes(kept[:-20])  # A line torn by the kill.
    assert call("batch", source, out, *SLOW).returncode == 0
    assert hashes(out) == expected and out.read_bytes().startswith(
        kept[: kept.rfind(b"\n", 0, -20) + 1]
    )


@pytest.mark.parametrize(
    "text",
    [
        "my notes",
        '{"id": 7, "prompt": "precious"}',
        '{"id": 0, "input_hash": "of another prompt"}\n',
        '{"id": "other", "error": null}\n',
        '{"id": 0, "prompt": "x"}\n',
    ],
)
def test_a_file_that_is_not_this_job_s_output_is_left_alone(job, text):
    job.out.write_text(text)
    assert "not an earlier run" in job.write([{"id": 0, "prompt": "Hi"}]).refusal()


def test_a_job_runs_on_a_disk_without_locks(tmp_path, no_locks):
    (tmp_path / "in").write_text('{"prompt": "What is 2 + 2?", "temperature": 0}')
    assert call("batch", "in", "out", "-m", "demo", cwd=tmp_path).returncode == 0
    assert [record["text"] for record in records(tmp_path / "out")] == ["2 + 2 = 4."]


def two_workers(process):
    """Wait for both: one may answer before the other has started."""

    def both():
        titles = {}
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                titles[child] = " ".join(child.cmdline())
        # Ray's dashboard queries cloud metadata addresses.
        assert not any("dashboard.py" in title for title in titles.values())
        workers = [child for child, title in titles.items() if title.startswith("ray::_RayWorker")]
        return len(workers) == 2 and workers

    return eventually(both)


@pytest.fixture
def env(tmp_path):
    """Cut the test off the network, and give it a clean environment for Ray."""
    with only_loopback() as isolated:
        if not isolated:
            pytest.skip("needs a network namespace")
        yield {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray looks for an outward address.
        }


@pytest.mark.slow
def test_two_ray_workers_give_the_same_replies_though_one_is_killed(long_job, tmp_path, env):
    (source, expected), out = long_job, tmp_path / "out.jsonl"
    with started(source, out, *SLOW, "--ray", env=env) as process:
        _, worker = two_workers(process)
        assert len(records(out)) < len(PROMPTS)
        worker.kill()
    assert process.returncode == 0 and hashes(out) == expected


@pytest.mark.slow
def test_a_local_cluster_admits_only_those_who_have_its_token(long_job, tmp_path, env):
    env["RAY_AUTH_MODE"] = "disabled"  # The default before Ray 2.59.
    with started(long_job[0], tmp_path / "out", *SLOW, "--ray", env=env) as process:
        raylet = two_workers(process)[0].parent()
        process.send_signal(signal.SIGSTOP)  # Keeps the cluster up for the two visits.
        try:
            token = raylet.environ()["RAY_AUTH_TOKEN"]
            commands = [child.cmdline() for child in psutil.Process(process.pid).children()]
            words = " ".join(word for command in commands for word in command)
            address = re.search(r"--gcs-address=(127\.0\.0\.1:\d+)", words)[1]
            visit = [sys.executable, "-c", f"import ray; ray.init({address!r})"]
            stranger, owner = (
                subprocess.run(visit, env=env | own, capture_output=True, text=True)
                for own in ({}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token})
            )
        finally:
            process.send_signal(signal.SIGCONT)
    assert stranger.returncode and "token" in stranger.stderr and token not in words
    assert owner.returncode == process.returncode == 0


def test_a_ray_without_tokens_is_refused(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__="2.40.0"))
    assert "Ray 2.52 or later" in job.write([{"prompt": "Hi"}]).refusal("--ray")


def test_a_ray_whose_dashboard_cannot_be_turned_off_is_refused(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__="3.0.0"))
    assert "dashboard of Ray 3.0.0" in job.write([{"prompt": "Hi"}]).refusal("--ray")


@pytest.mark.slow
def test_a_cluster_of_two_nodes_gives_the_same_replies_though_a_worker_is_killed(
    long_job, tmp_path, env
):
    (source, expected), out = long_job, tmp_path / "out.jsonl"
    command, pipe = [sys.executable, ROOT / "tests/batch/two_nodes.py"], subprocess.PIPE
    env["RAY_AUTH_TOKEN"] = secrets.token_hex()
    own = env | {"RAY_AUTH_MODE": "token"}
    with subprocess.Popen(command, env=own, stdin=pipe, stdout=pipe, text=True) as cluster:
        address = cluster.stdout.readline().strip()
        with started(source, out, *SLOW, "--threads", 1, "--ray", address, env=env) as process:
            first, second = two_workers(cluster)
            assert first.ppid() != second.ppid() and len(records(out)) < len(PROMPTS)
            second.kill()
    assert process.returncode == 0 and hashes(out) == expected


@pytest.mark.parametrize("empty", ["null", "NaN"])
def test_the_empty_cells_of_a_table_count_as_left_out(tmp_path, empty):
    chat = [{"role": "user", "content": "What is 1 + 1?"}]
    rows = [
        {"prompt": "What is 2 + 2?", "max_tokens": 2.0},
        {"messages": chat},
        {"custom_id": "c", "body": {"messages": chat}},
    ]
    columns = dict.fromkeys(["prompt", "messages", "max_tokens", "custom_id", "url", "body"])
    text = "\n".join(json.dumps(columns | row) for row in rows)
    (tmp_path / "in").write_text(text.replace("null", empty))
    call("batch", "in", "out", "-m", "demo", "--temp", 0, cwd=tmp_path)
    a, b, c = records(tmp_path / "out")
    assert (a["id"], len(a["token_ids"]), b["text"]) == (1, 2, "1 + 1 = 2.")
    assert c["response"]["body"]["choices"][0]["message"]["content"] == "1 + 1 = 2."


def test_a_line_s_constraint_beats_the_flag_s_and_a_budget_ends_its_reasoning(tmp_path):
    lines = [
        {},
        {"regex": "[a-c]{3}"},
        {"schema": {"const": 7}},
        {"think": True, "thinking_budget": 0},
        {"reasoning_effort": "high"},
        {"regex": "("},
    ]
    source, out, grammar = (tmp_path / name for name in ("in.jsonl", "out.jsonl", "g.lark"))
    source.write_text("\n".join(json.dumps({"prompt": "What is 2 + 3?"} | line) for line in lines))
    grammar.write_text('start: "five"')
    call("batch", source, out, "-m", "demo", "--temp", 0, "--grammar", grammar)
    flag, regex, schema, budget, effort, bad = records(out)
    assert (flag["text"], schema["text"]) == ("five", "7")
    assert re.fullmatch("[a-c]{3}", regex["text"]) and "regex" in bad["error"]["message"]
    assert not budget["reasoning"] and effort["reasoning"]
    assert flag["settings"]["grammar"] == grammar.read_text()
