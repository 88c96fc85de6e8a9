"""What may go wrong before a command does any work."""

import subprocess

import pytest

from bonsai_mlx.hub.sources import DEMO
from tests.cli.inline import call
from tests.helpers import COMMAND


@pytest.mark.parametrize("module", ["typing", "click", "bonsai_mlx.cli.flags.api_key", "numpy"])
def test_ctrl_c_during_an_import_shows_no_traceback(module):
    script = f"""
import signal, sys
sys.modules.pop("typing", None)
sys.addaudithook(lambda e, a: e == "import" and a[0] == {module!r} and signal.raise_signal(2))
from bonsai_mlx.cli.main import main
main()"""
    command = [COMMAND[0], "-c", script, "generate", "-m", "demo", "Hi"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (130, "Interrupted.")


@pytest.mark.parametrize(
    "line",
    [
        *("TOP_P=7", "SEED=x", "PRESET=wild", "JSON_SCHEMA=no", "GRAMMAR=.env", "REGEX=("),
        *("MODEL=./no.gguf", "TOKENIZER=no.json", "LAYOUT=q2_0", "QUANT=q4_0", "DRAFT=on"),
        *("BACKEND=none", "THREADS=0", "CONTEXT=99999999", "CONTEXT=2", "KV=q9", "KV_MEMORY=0.1"),
        *("DRAFT=mtp", "PROMPT_CACHE=.env", "STOP=" + "x" * 300),
    ],
    ids=lambda line: line[:20],
)
def test_an_error_about_a_variable_names_its_file(tmp_path, line):
    (tmp_path / ".env").write_text(f"BONSAI_MODEL=demo\nBONSAI_MIN_P=0\nBONSAI_{line}\n")
    (tmp_path / "below").mkdir()
    done = call("generate", "Hi", cwd=tmp_path / "below")
    assert done.returncode and f"BONSAI_{line.partition('=')[0]} " in done.stderr
    assert str(tmp_path / ".env") in done.stderr and "MIN_P" not in done.stderr


@pytest.mark.parametrize("line", ["CORS_ORIGIN=nonsense", "MODEL=./no.gguf"])
def test_an_error_about_a_server_s_variable_names_it(line):
    name, value = f"BONSAI_{line}".split("=")
    done = call("serve", "--port", 0, variables={"BONSAI_MODEL": "./no.gguf", name: value})
    assert done.returncode == 1 and done.stderr.endswith(f"{name} is set in the environment.\n")


def test_a_variable_is_not_blamed_for_a_word_in_the_message():
    done = call("generate", "-m", "./seed.gguf", "Hi", variables={"BONSAI_SEED": "1"})
    assert "seed.gguf" in done.stderr and "BONSAI_SEED" not in done.stderr


def test_the_file_is_not_blamed_for_a_flag_or_a_variable(tmp_path):
    (tmp_path / ".env").write_text("BONSAI_MODEL=demo\nBONSAI_TOP_P=0.5\n")
    assert "BONSAI" not in call("generate", "Hi", "--top-p", 7, cwd=tmp_path).stderr
    done = call("generate", "Hi", cwd=tmp_path, variables={"BONSAI_TOP_P": "7"})
    assert done.stderr.endswith("BONSAI_TOP_P is set in the environment.\n")


@pytest.mark.parametrize(
    ("variable", "form"),
    [("BONSAI_JSON_SCHEMA", '{"const": %d}'), ("BONSAI_GRAMMAR", 'start: "%d"')],
)
def test_dotenv_s_paths_start_at_its_own_folder(tmp_path, variable, form):
    (tmp_path / ".env").write_text(f"BONSAI_MODEL=m.gguf\n{variable}=form\n")
    (tmp_path / "m.gguf").symlink_to(DEMO)
    (below := tmp_path / "below").mkdir()
    (tmp_path / "form").write_text(form % 1)
    (below / "form").write_text(form % 2)
    assert call("generate", "Hi", cwd=below).stdout == "1\n"
    assert call("generate", "Hi", cwd=below, variables={variable: "form"}).stdout == "2\n"

    (tmp_path / "form").unlink()
    assert f"Cannot read {tmp_path / 'form'}" in call("generate", "Hi", cwd=below).stderr


def test_a_file_that_dotenv_names_may_start_at_the_home_folder(tmp_path):
    (tmp_path / ".env").write_text("BONSAI_MODEL=demo\nBONSAI_GRAMMAR=~/g.lark\n")
    (tmp_path / "g.lark").write_text('start: "oak"')
    assert call("generate", "Hi", cwd=tmp_path, variables={"HOME": str(tmp_path)}).stdout == "oak\n"


@pytest.mark.parametrize("name", ["BONSAI_IMAGE_MODEL", "BONSAI_BACKEND"])
def test_an_error_about_a_picture_s_variable_names_it(name):
    done = call("image", "A tree", variables={"BONSAI_IMAGE_MODEL": "demo", name: "nowhere"})
    assert done.stderr.endswith(f"{name} is set in the environment.\n")
