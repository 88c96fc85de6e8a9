"""The package as it is built and installed, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.checkpoints import CONFIG, ROOT, random_weights
from tests.exports import write_mlx
from tests.helpers import COMMAND, TIERS, run

HEAVY = {"numpy", "mlx", "rich", "starlette", "onnx", "huggingface_hub", "jinja2", "prompt_toolkit"}
HEAVY |= {"gguf", "llguidance", "PIL", "pydantic", "pygments", "tokenizers"}


def shipped(source):
    """Where each file of the package belongs in a wheel."""
    paths = (
        path for top in ("bonsai_mlx", "convert", "metal") for path in (source / top).rglob("*")
    )
    files = (path.relative_to(source) for path in paths if path.is_file())
    names = (file.as_posix() for file in files if "csrc" not in file.parts)
    return {f"bonsai_mlx/{name.removeprefix('bonsai_mlx/')}" for name in names}


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
@pytest.mark.slow
def test_a_wheel_made_from_the_sdist_works_with_or_without_a_compiler(tmp_path, compiler):
    leftovers = shutil.ignore_patterns(".*", "build", "tests", "__pycache__", "*.so", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, env=os.environ | {"CC": compiler}, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert shipped(source) <= set(wheel.namelist())

    def installed(*arguments, hidden=""):
        # -S leaves out the checkout, which a .pth file would bring in.
        script = f"import sys; sys.modules.update(dict.fromkeys({hidden.split()}));"
        script += "import bonsai_mlx.__main__"
        path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
        command = [sys.executable, "-S", "-c", script, *map(str, arguments)]
        variables = os.environ | {"PYTHONPATH": path, "PATH": ""}  # No compiler is in reach.
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    installed("convert", "demo", tmp_path / "copy.gguf", "--quant", "q2_0")
    reply = installed("generate", "-m", tmp_path / "copy.gguf", "What is 2 + 2?")
    assert reply.stdout == "2 + 2 = 4.\n"
    installed("image", "oak", "-m", "demo", "--size", 32, "--steps", 1, "-o", tmp_path / "oak.png")
    assert (tmp_path / "oak.png").read_bytes().startswith(b"\x89PNG")

    one_bit = write_mlx(tmp_path / "mlx", random_weights("binary", CONFIG), 1)
    for hidden, fallback in (("mlx", "reference"), ("", "mlx")):
        done = installed("generate", "-m", one_bit, "Hi", "-n", 2, "--json", hidden=hidden)
        backend = json.loads(done.stdout)["backend"]
        assert backend in (TIERS[0] if compiler == "cc" else fallback, "metal")
        warning = f"Using {fallback} instead of cpu. The CPU kernels were not compiled."
        assert (warning in done.stderr) == (backend == fallback)


@pytest.mark.parametrize(
    ("system", "machine", "version", "wanted"),
    [
        ("darwin", "arm64", "Darwin Kernel Version 22.6.0: root:xnu-8796/RELEASE_ARM64", False),
        ("darwin", "arm64", "Darwin Kernel Version 23.0.0: root:xnu-10002/RELEASE_ARM64", True),
        ("darwin", "arm64", "Darwin Kernel Version 25.1.0: root:xnu-12377/RELEASE_ARM64", True),
        ("darwin", "x86_64", "Darwin Kernel Version 24.0.0: root:xnu-11215/RELEASE_X86_64", False),
        ("linux", "aarch64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.140-1", False),
    ],
)
def test_mlx_is_required_only_where_it_has_a_wheel(system, machine, version, wanted):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (mlx,) = (each for each in map(Requirement, listed) if each.name == "mlx")
    there = {"sys_platform": system, "platform_machine": machine, "platform_version": version}
    assert mlx.marker.evaluate(there) == wanted


def test_info_and_benchmark_show_the_tier_that_is_chosen():
    assert ", ".join(TIERS) in run("info", "demo").stdout
    done = run("benchmark", "-m", "demo", "--backend", "cpu", "-p", 2, "-n", 0, "-r", 1)
    assert TIERS[0] in done.stdout


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"]], ids=" ".join)
def test_help_loads_no_heavy_library(arguments):
    done = subprocess.run(
        [COMMAND[0], "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Usage" in done.stdout and "click" in imported and not imported & HEAVY


def test_a_run_on_the_cpu_loads_no_gpu_code():
    arguments = ["generate", "-m", "demo", "Hi", "-n", "1", "--backend", "cpu"]
    command = [COMMAND[0], "-X", "importtime", *COMMAND[1:], *arguments]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "backends.cpu" in imported and "cuda" not in imported and "backends.gpu" not in imported
    assert not {"vulkan", "ziglang", "cffi"} & set(imported.split())


def test_shell_completion_offers_commands_and_flags():
    def complete(words):
        variables = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return run(variables=variables | {"_BONSAI_MLX_COMPLETE": "bash_complete"}).stdout.split()

    assert complete("bonsai-mlx gen") == ["plain,generate"]
    assert complete("bonsai-mlx chat --thr") == ["plain,--threads"]
    assert complete("bonsai-mlx chat -m ternary-8") == ["plain,ternary-8b"]
    assert complete("bonsai-mlx chat --preset cr") == ["plain,creative"]
    assert complete("bonsai-mlx convert --quant t") == ["plain,tq2_0_g128"]
    for words in ("chat -m ./m", "batch ./m", "convert ./m", "generate --json-schema ./m"):
        assert complete(f"bonsai-mlx {words}") == ["file,./m"]
