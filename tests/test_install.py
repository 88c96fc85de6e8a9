"""The package as it is built and installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.checkpoints import CONFIG, ROOT, random_weights
from tests.exports import write_mlx
from tests.helpers import COMMAND, run

HEAVY = {"numpy", "mlx", "rich", "fastapi", "onnx", "huggingface_hub", "jinja2", "prompt_toolkit"}


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_a_wheel_made_from_the_sdist_works_with_or_without_a_compiler(tmp_path, compiler):
    leftovers = shutil.ignore_patterns(".*", "build", "tests", "*.so", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, env=os.environ | {"CC": compiler}, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert "bonsai_mlx/metal/kernels/gemv.metal" in wheel.namelist()

    def installed(*arguments, hidden=""):
        # -S leaves out the checkout, which a .pth file would bring in.
        script = f"import sys; sys.modules.update(dict.fromkeys({hidden.split()}));"
        script += "import bonsai_mlx.__main__"
        path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
        command = [sys.executable, "-S", "-c", script, *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    installed("convert", "demo", tmp_path / "copy.gguf", "--quant", "q2_0")
    assert (
        installed("generate", "-m", tmp_path / "copy.gguf", "What is 2 + 2?").stdout
        == "2 + 2 = 4.\n"
    )
    one_bit = write_mlx(tmp_path / "mlx", random_weights("binary", CONFIG), 1)
    said = installed("generate", "-m", one_bit, "Hi", "-n", 2, hidden="mlx").stderr
    assert (
        ("on cpu:" in said)
        if compiler == "cc"
        else ("not compiled" in said and "on reference" in said)
    )


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"]], ids=" ".join)
def test_help_loads_no_heavy_library(arguments):
    done = subprocess.run(
        [COMMAND[0], "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Usage" in done.stdout and "click" in imported and not imported & HEAVY


def test_shell_completion_offers_commands_and_flags():
    def complete(words):
        variables = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return run(variables=variables | {"_BONSAI_MLX_COMPLETE": "bash_complete"}).stdout.split()

    assert complete("bonsai-mlx gen") == ["plain,generate"]
    assert complete("bonsai-mlx chat --thr") == ["plain,--threads"]
