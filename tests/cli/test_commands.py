"""The commands. Those that try a pipe, a signal or a stream's encoding get a process."""

import json
import os
import signal
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

from bonsai_mlx.backends import arithmetic
from tests import checkpoints
from tests.cli.inline import call
from tests.helpers import COMMAND, TIERS, run

FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."


def test_stdout_carries_the_reply_alone():
    done = run("generate", "-m", "demo", "--think", FRANCE)
    assert (done.returncode, done.stdout) == (0, PARIS + "\n")
    assert "Its capital is Paris." in done.stderr and "generated at" in done.stderr


def test_a_character_is_written_whole_unless_the_limit_cuts_it(demo):
    question = "Say bonsai in Japanese."
    length = len(demo.generate(question, temperature=0).token_ids)
    done = run("generate", "-m", "demo", "--temp", 0, "-n", length - 1, question)
    assert (done.returncode, done.stdout) == (0, "In Japanese it is 盆栽 \ufffd\n")


def test_a_reply_that_fills_the_context_says_so():
    done = call(
        "generate", "-m", "demo", "--context", 256, "--raw", "--ignore-eos", "<think>" * 255
    )
    assert done.returncode == 0 and "context of 256 tokens is full" in done.stderr


def test_json_has_the_promised_fields(demo):
    reply = json.loads(call("generate", "-m", "demo", "--temp", 0, "--json", FRANCE).stdout)
    expected = demo.generate(FRANCE, temperature=0, fingerprint=True)
    for name in (
        "text",
        "reasoning",
        "token_ids",
        "prompt_tokens",
        "finish_reason",
        "logits_sha256",
    ):
        assert reply[name] == getattr(expected, name)
    assert reply["cached_tokens"] == 0 and reply["prompt_tps"] > 0 and reply["generation_tps"] > 0


def test_the_statistics_say_how_much_of_the_prompt_was_cached(tmp_path):
    arguments = ["generate", "-m", "demo", FRANCE * 9, "--prompt-cache", tmp_path]
    cold, warm = call(*arguments), call(*arguments)
    cached = json.loads(call(*arguments, "--json").stdout)["cached_tokens"]
    assert "cached" not in cold.stderr and f"prompt tokens ({cached} cached) at" in warm.stderr


@pytest.mark.parametrize("how", [["-p", FRANCE], ["-"], ["-p", "-"], []], ids=str)
def test_the_prompt_can_come_by_flag_or_pipe(how):
    assert call("generate", "-m", "demo", *how, input=FRANCE).stdout == PARIS + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_reads_as_people_save_it(tmp_path, demo, encoding):
    path = tmp_path / "ma question é.txt"
    path.write_bytes("Café\r\nau lait".encode(encoding))
    done = call("generate", "-m", "demo", "--prompt-file", path, "--temp", 0, "--json")
    expected = demo.generate("Café\nau lait", temperature=0, fingerprint=True)
    assert json.loads(done.stdout)["logits_sha256"] == expected.logits_sha256


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_beats_a_variable_which_beats_dotenv(tmp_path, encoding):
    (tmp_path / ".env").write_bytes("BONSAI_MODEL=demo\r\nBONSAI_MAX_TOKENS=1\r\n".encode(encoding))
    (tmp_path / "below").mkdir()

    def length(*flags, **variables):
        done = call(
            "generate", FRANCE, "--json", *flags, cwd=tmp_path / "below", variables=variables
        )
        assert "--max-tokens" in done.stderr
        return len(json.loads(done.stdout)["token_ids"])

    assert [length(), length(BONSAI_MAX_TOKENS="2"), length("-n", 3, BONSAI_MAX_TOKENS="2")] == [
        1,
        2,
        3,
    ]


def test_a_stop_variable_is_one_string_and_a_preset_flag_beats_variables():
    variables = {"BONSAI_STOP": " is P", "BONSAI_TEMPERATURE": "1000", "BONSAI_TOP_P": "1"}
    done = call("generate", "-m", "demo", FRANCE, "--preset", "greedy", variables=variables)
    assert done.stdout == "The capital of France\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "missing.gguf", "Hi"], "--model demo"),
        (["-m", checkpoints.ROOT / "LICENSE", "Hi"], "not a GGUF"),
        (["-m", checkpoints.ROOT / "docs", "Hi"], "no config.json"),
        (["-m", "demo"], "no prompt"),
        (["-m", "demo", "Hi", "-p", "Ho"], "one prompt"),
        (["-m", "demo", "--prompt-file", "missing.txt"], "Cannot read missing.txt"),
        (["-m", "demo", "Hi", "--top-p", "2"], "top_p must be a number from 0 to 1"),
        (["-m", "demo", "Hi", "--seed", "x"], "--seed"),
        (["-m", "demo", "Hi", "--threads", "0"], "threads must be"),
        (["-m", "demo", "Hi", "--backend", "opengl"], "no backend 'opengl'"),
        (["-m", "demo", "Hi", "--backend", "cpu:mmx"], "cpu:scalar"),
        (["-m", "demo", "Hi", "--kv-memory", "0.1"], "--kv-memory allows 100.0 kB. Raise it"),
        (["-m", "demo", "Hi", "--layout", "q2_0"], "do not fit --layout q2_0"),
        (["-m", "demo", "Hi", "--context", "9999"], "more than this model's 4,096"),
        (
            ["-m", "demo", "--raw", "<think>" * 256, "--context", "256"],
            "256 tokens, but the context holds 256",
        ),
    ],
)
def test_a_mistake_gets_one_message(arguments, message):
    done = call("generate", *arguments)
    assert done.returncode in (1, 2) and not done.stdout
    assert done.stderr.count("Error:") == 1 and message in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate demo", "use -m demo"),
        ("verify model.gguf", "use -m model.gguf"),
        ("generate demo Hi", "goes after -m"),
        ("generate Hi --top-p 90", "top_p must be"),
        ("generate Hi --logprobs 2", "for --json"),
        ("generate Hi --draft on", "lookup, mtp, off or"),
        ("chat --kv q9", "kv must be"),
        ("chat --preset wild", "preset must be"),
        ("verify --backend cpu,opengl", "no backend 'opengl'"),
        ("benchmark --threads 0", "threads must be"),
        ("benchmark --weights 1-bit", "--shape"),
        ("info demo -m other", "one model"),
        ("embed", "no text"),
        ("image image-1bit", "use -m image-1bit"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_download(line, message):
    done = call(*line.split())
    assert done.returncode in (1, 2) and message in done.stderr


def test_piped_text_joins_a_prompt_on_request_and_is_never_left_out_in_silence(demo):
    command = ["generate", "-m", "demo", "Read:", "--temp", 0, "--json"]
    for flags, prompt in (([], "Read:"), (["--prompt-file", "-"], "Read:\n\nA tree")):
        done = run(*command, *flags, input="A tree")
        expected = demo.generate(prompt, temperature=0, fingerprint=True)
        assert json.loads(done.stdout)["logits_sha256"] == expected.logits_sha256
        assert ("left out" in done.stderr) == (not flags)


@pytest.mark.slow
def test_a_pipe_that_has_yet_to_speak_is_mentioned_and_not_waited_for():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w"):
        done = run("generate", "-m", "demo", FRANCE, input=None, stdin=reading)
    assert done.stdout == PARIS + "\n" and "left out" in done.stderr
    for nothing in ({"input": ""}, {"input": None, "stdin": subprocess.DEVNULL}):
        assert "left out" not in run("generate", "-m", "demo", FRANCE, **nothing).stderr


@pytest.mark.parametrize("command", ["generate", "embed", "image"])
def test_a_redirected_file_that_is_not_read_is_mentioned(command):
    assert "left out" in call(command, "-m", "./absent", "Hi", input="A tree").stderr
    assert "left out" not in call(command, "-m", "./absent", input="A tree").stderr


@pytest.mark.parametrize(
    "line",
    [
        "generate --json-schema s.json",
        "generate --json-schema s.json --json",
        "run --regex [a-z]{99}",
        "generate --grammar g.lark",
        "chat --json-schema s.json",
    ],
)
def test_a_reply_that_is_cut_short_of_its_form_is_a_failure(tmp_path, line):
    (tmp_path / "s.json").write_text('{"const": ["oak", "elm", "ash"]}')
    (tmp_path / "g.lark").write_text('start: "oak, elm and ash"')
    cut, whole = (
        call(*line.split(), "-m", "demo", "-n", limit, input="Hi", cwd=tmp_path)
        for limit in (5, 200)
    )
    assert (cut.returncode, whole.returncode) == (1, 0)
    assert cut.stdout.strip() and "Error: The reply was cut at 5 tokens" in cut.stderr


def test_json_that_a_stop_string_cuts_is_a_failure(tmp_path):
    (tmp_path / "s.json").write_text('{"const": ["oak", "elm"]}')
    done = call("generate", "-m", "demo", "Hi", "--json-schema", tmp_path / "s.json", "--stop", ",")
    assert done.returncode == 1 and "stop string ','" in done.stderr


def test_max_seq_len_is_the_context():
    done = call("run", "-m", "demo", "--max-seq-len", 8, "-p", FRANCE)
    assert done.returncode == 1 and "context holds 8" in done.stderr.replace("(", "")


def test_a_closed_stdout_gets_one_message():
    done = run("generate", "-m", "demo", "Hi", preexec_fn=lambda: os.close(1))
    assert done.returncode == 1 and "standard output is closed" in done.stderr


def test_a_wrong_variable_is_named():
    done = call("generate", "-m", "demo", "Hi", variables={"BONSAI_THREADS": "many"})
    assert done.returncode == 2 and "BONSAI_THREADS" in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_behind_stdout_gets_one_message():
    with open("/dev/full", "w") as full:
        done = run("generate", "-m", "demo", "Hi", stdout=full)
    assert done.returncode == 1 and "No space left" in done.stderr


def test_ctrl_c_ends_a_reply_cleanly():
    arguments = ["generate", "-m", "demo", "Hi", "--ignore-eos", "--backend", "reference"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *arguments], **pipes) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].strip() == b"Interrupted."
    assert process.returncode == 130


@pytest.mark.parametrize("family", ["binary", "ternary"])
def test_verify_runs_the_reference_and_every_tier(folder, family):
    done = call("verify", "-m", folder(family), "-n", 3, "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 0 and result["identical"]
    assert set(result["logits_sha256"]) >= {*TIERS, "reference"}


def test_verify_notices_a_sum_in_another_order(monkeypatch):
    monkeypatch.setattr(arithmetic, "RUN", 128)
    done = call("verify", "-m", "demo", "-n", 2)
    assert done.returncode == 1 and "reference differ" in done.stderr


def test_perplexity_agrees_with_transformers(folder):
    path = checkpoints.ROOT / "tests/prose.txt"
    result = json.loads(
        call("perplexity", path, "-m", folder("dense"), "--window", 200, "--json").stdout
    )
    oracle = AutoModelForCausalLM.from_pretrained(folder("dense"), dtype=torch.float32)
    windows = torch.tensor([checkpoints.tokenizer().encode(checkpoints.PROSE).ids]).split(
        200, dim=1
    )
    with torch.no_grad():
        total = sum(oracle(w, labels=w).loss.item() * (w.numel() - 1) for w in windows)
    assert result["tokens"] == sum(w.numel() - 1 for w in windows)
    assert result["loss"] == pytest.approx(total / result["tokens"], rel=1e-4)


def test_settings_that_do_not_apply_are_no_obstacle(tmp_path):
    (tmp_path / ".env").write_bytes("OTHER=café".encode("latin-1"))
    done = call(
        "generate",
        "-m",
        "demo",
        "--raw",
        "Hi",
        "-n",
        1,
        cwd=tmp_path,
        variables={"BONSAI_SYSTEM": "x"},
    )
    assert done.returncode == 0 and ".env is not UTF-8" in done.stderr
