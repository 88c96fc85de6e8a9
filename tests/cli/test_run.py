"""`run`, and a model as an argument."""

import json
import os
import pty
import shlex
import subprocess

import pytest

from tests.cli.inline import call
from tests.helpers import COMMAND, run

FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris.\n"


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        (["demo", "Read", "this:"], "", "Read this:"),
        (["demo", "Read:"], "\n", "Read:"),
        (["demo", "Read:"], "A\ntree", "Read:\n\nA\ntree"),
        (["demo"], "A\ntree", "A\ntree"),
        (["demo", "-"], "A tree", "A tree"),
        (["--model", "demo", "--prompt", "Read:"], "A tree", "Read:\n\nA tree"),
        (["-m", "demo", "demo"], "", "demo"),
    ],
    ids=str,
)
def test_the_prompt_is_the_words_and_then_the_piped_text(demo, arguments, piped, prompt):
    done = call("run", *arguments, "--temp", 0, "-n", 2, "--json", input=piped)
    expected = demo.generate(prompt, temperature=0, max_tokens=2, fingerprint=True)
    assert json.loads(done.stdout)["logits_sha256"] == expected.logits_sha256


def test_with_no_prompt_a_terminal_gets_a_chat():
    ours, theirs = pty.openpty()
    os.write(ours, f"{FRANCE}\n/exit\n".encode())
    done = subprocess.run(
        [*COMMAND, "run", "demo"], stdin=theirs, capture_output=True, text=True, timeout=120
    )
    os.close(ours)
    os.close(theirs)
    assert done.stdout == PARIS and "/help" in done.stderr


def test_a_slow_pipe_is_waited_for_and_the_wait_is_explained():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "run", "demo"], text=True, **pipes) as process:
        assert "Waiting for piped text" in process.stderr.readline()
        assert process.communicate(FRANCE)[0] == PARIS


def test_an_argument_beats_the_variable_which_is_then_not_blamed():
    variables = {"BONSAI_MODEL": "other.gguf"}
    assert call("chat", "demo", input=FRANCE, variables=variables).stdout == PARIS
    for command in (["serve", "--port", 0], ["info"]):
        done = run(*command, "missing.gguf", variables=variables)
        assert done.returncode == 1 and "no model at missing.gguf" in done.stderr
        assert "BONSAI_MODEL" not in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chat demo -m demo", "one model"),
        ("run demo Hi -p Ho", "one prompt"),
        ("run 'Why is the sky blue?'", "model comes first"),
        ("run './my model.gguf' Hi", "no model at"),
        ("run demo --json", "need a prompt"),
        ("run image-1bit Hi", "bonsai-mlx image"),
        ("run bonsai-8 Hi", "short names"),
        ("pull demo --update", "on the Hub"),
    ],
)
def test_a_mistake_is_named(line, message):
    done = call(*shlex.split(line))
    assert done.returncode in (1, 2) and message in done.stderr
