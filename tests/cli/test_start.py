"""What may go wrong before a command does any work."""

import subprocess

import pytest

from bonsai_mlx.hub.sources import DEMO
from tests.cli.inline import call
from tests.helpers import COMMAND


@pytest.mark.parametrize("module", ["typing", "click", "bonsai_mlx.cli.commands.serve", "numpy"])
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
    ["TOP_P=7", "THREADS=0", "CONTEXT=99999999", "SEED=x", "MODEL=./no.gguf", "JSON_SCHEMA=no"],
)
def test_an_error_about_a_variable_names_its_file(tmp_path, line):
    (tmp_path / ".env").write_text(f"BONSAI_MODEL=demo\nBONSAI_MIN_P=0\nBONSAI_{line}\n")
    (tmp_path / "below").mkdir()
    done = call("generate", "Hi", cwd=tmp_path / "below")
    assert done.returncode and f"BONSAI_{line.partition('=')[0]} " in done.stderr
    assert str(tmp_path / ".env") in done.stderr and "MIN_P" not in done.stderr


def test_the_file_is_not_blamed_for_a_flag_or_a_variable(tmp_path):
    (tmp_path / ".env").write_text("BONSAI_MODEL=demo\nBONSAI_TOP_P=0.5\n")
    assert "BONSAI" not in call("generate", "Hi", "--top-p", 7, cwd=tmp_path).stderr
    done = call("generate", "Hi", cwd=tmp_path, variables={"BONSAI_TOP_P": "7"})
    assert done.stderr.endswith("BONSAI_TOP_P is set in the environment.\n")


def test_dotenv_s_model_is_beside_it_and_its_schema_is_in_the_current_folder(tmp_path):
    (tmp_path / ".env").write_text("BONSAI_MODEL=m.gguf\nBONSAI_JSON_SCHEMA=s.json\n")
    (tmp_path / "m.gguf").symlink_to(DEMO)
    (tmp_path / "below").mkdir()
    (tmp_path / "s.json").write_text('{"const": 1}')
    (tmp_path / "below/s.json").write_text('{"const": 2}')
    assert call("generate", "Hi", cwd=tmp_path / "below").stdout == "2\n"


def test_a_file_that_dotenv_names_may_start_at_the_home_folder(tmp_path):
    (tmp_path / ".env").write_text("BONSAI_MODEL=demo\nBONSAI_GRAMMAR=~/g.lark\n")
    (tmp_path / "g.lark").write_text('start: "oak"')
    assert call("generate", "Hi", cwd=tmp_path, variables={"HOME": str(tmp_path)}).stdout == "oak\n"


def test_an_error_about_the_image_model_names_its_variable():
    done = call("image", "A tree", variables={"BONSAI_IMAGE_MODEL": "nowhere"})
    assert done.stderr.endswith("BONSAI_IMAGE_MODEL is set in the environment.\n")
