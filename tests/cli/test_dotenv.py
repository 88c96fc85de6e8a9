"""Which .env files are obeyed, and what becomes of an API key in one."""

import json
import os

import pytest

from bonsai_mlx.hub.sources import DEMO
from tests.cli.inline import call
from tests.helpers import run
from tests.serving import Server

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
NOBODY = 65534
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture
def below(tmp_path):
    (folder := tmp_path / "shared/below").mkdir(parents=True)
    return folder


def give_away(path):
    os.chown(path, NOBODY, NOBODY)


def give_away_a_link(path):
    path.symlink_to(path.rename(path.with_name("target")))
    os.lchown(path, NOBODY, NOBODY)


def link_to_another_s(path):
    path.symlink_to(path.rename(path.with_name("target")))
    give_away(path)


def let_anyone_write(path):
    path.chmod(0o666)


def serve(folder, *flags, **variables):
    """The model is missing, so even a server that starts soon ends."""
    return call("serve", "missing.gguf", "--port", 0, *flags, cwd=folder, variables=variables)


@pytest.mark.parametrize(
    "spoil",
    [
        *(pytest.param(f, marks=as_root) for f in (give_away, give_away_a_link, link_to_another_s)),
        let_anyone_write,
    ],
)
def test_a_file_that_another_user_controls_is_named_and_passed_over(tmp_path, below, spoil):
    (tmp_path / ".env").write_text("BONSAI_MAX_TOKENS=2")
    (theirs := below.parent / ".env").write_text("BONSAI_MAX_TOKENS=1")
    spoil(theirs)
    done = call("generate", "-m", "demo", "Hi", "--json", cwd=below)
    assert json.loads(done.stdout)["generated_tokens"] == 2 and str(theirs) in done.stderr


def test_only_the_nearest_file_gives_settings(tmp_path, below):
    (tmp_path / ".env").write_text("BONSAI_TOP_P=7")
    (below.parent / ".env").write_text("OTHER=1")
    (below / ".env").mkdir()  # As a virtual environment is often named.
    done = call("generate", "-m", "demo", "Hi", cwd=below)
    assert done.returncode == 0 and ".env" not in done.stderr


@pytest.mark.parametrize("data", [b'BONSAI_SYSTEM="Be brief', b"BONSAI_SYSTEM=caf\xe9"])
def test_a_setting_that_cannot_be_read_is_an_error(tmp_path, data):
    (tmp_path / ".env").write_bytes(data)
    done = call("generate", "-m", "demo", "Hi", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "") and str(tmp_path / ".env") in done.stderr


@pytest.mark.parametrize("under_another", [False, True])
@pytest.mark.parametrize(
    "data",
    [
        b"BONSAI_API_KEY=${UNSET}",
        b"BONSAI_API_KEY=sk-${UNSET}",
        b"BONSAI_API_KEY=$SECRET",
        b"BONSAI_API_KEY=${SECRET:?is needed}",
        b"BONSAI_API_KEY=$(cat key.txt)",
        b"BONSAI_API_KEY=",
        b"BONSAI_API_KEY",
        b"export BONSAI_API_KEY=' '",
        b"BONSAI_API_KEY= # sesame",
        b'BONSAI_API_KEY="sesame',
        b"BONSAI_API_KEY: sesame",
        b"set BONSAI_API_KEY=sesame",
        b'OTHER="open\nBONSAI_API_KEY=sesame\nLAST=x"',
        b'PASSWORD="a#b" BONSAI_API_KEY=sesame',
        b"bonsai_api_key=sesame",
        b"BONSAI_APIKEY=sesame",
        b"# caf\xe9\rBONSAI_API_KEY=sesame",
        b"BONSAI_API_KEY=ses\0ame",
        "BONSAI_API_KEY=sesame".encode("utf-16-le"),
        "BONSAI_API_KEY=sesame".encode("utf-32"),
    ],
)
def test_a_key_that_cannot_be_used_stops_the_server(tmp_path, below, data, under_another):
    (tmp_path / ".env").write_bytes(data)
    if under_another:
        (below / ".env").write_text("OTHER=1")
    done = serve(below, "--allow-no-key")
    error = done.stderr.partition("Error:")[2]
    assert done.returncode and "BONSAI_API_KEY" in error and str(tmp_path / ".env") in error
    assert "Listening" not in done.stderr and "sesame" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ([], {"BONSAI_API_KEY": ""}),
        ([], {"BONSAI_API_KEY": " "}),
        ([], {"BONSAI_API_KEY_FILE": "key.txt"}),
        (["--api-key", ""], {}),
        (["--api-key", "sesame\r"], {}),
    ],
)
def test_a_flag_or_a_variable_with_no_usable_key_stops_the_server(below, flags, variables):
    done = serve(below, *flags, **variables)
    assert done.returncode and "key" in done.stderr and "Listening" not in done.stderr


def dangle(path):
    path.unlink()
    path.symlink_to("absent")


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [pytest.param(give_away, marks=as_root), dangle])
def test_a_key_that_may_be_in_a_skipped_file_must_be_waived(below, spoil):
    (below / ".env").write_text("BONSAI_API_KEY=sesame")
    spoil(below / ".env")
    done = serve(below)
    assert "--allow-no-key" in done.stderr and "Listening" not in done.stderr
    with Server("--allow-no-key", cwd=below) as server:
        assert server.ask("/v1/models")[0] == 200


@pytest.mark.slow
def test_a_parent_s_key_is_used_and_the_log_names_each_file(tmp_path, below):
    (tmp_path / ".env").write_text("WORD=sesame\nBONSAI_API_KEY=open-${WORD}\nBONSAI_TOP_P=7")
    (below / ".env").write_text("OTHER=1")
    with Server(cwd=below, env=os.environ | {"BONSAI_API_KEY": ""}) as server:
        assert server.ask("/v1/models")[0] == 401
        assert server.ask("/v1/models", x_api_key="open-sesame")[0] == 200
        assert str(tmp_path / ".env") in server.log and str(below / ".env") in server.log
        assert "sesame" not in server.log


@pytest.mark.slow
def test_a_file_that_means_no_key_is_no_obstacle(tmp_path, below):
    (tmp_path / ".env").write_text("# BONSAI_API_KEY=old\nOPENAI_API_KEY=")
    (below / ".env").write_bytes(b"OTHER=caf\xe9")
    with Server(cwd=below) as server:
        assert server.ask("/v1/models")[0] == 200


@pytest.mark.slow
def test_any_letters_work_under_an_ascii_locale(tmp_path, demo):
    (tmp_path / "modèle.gguf").symlink_to(DEMO)
    lines = ["MODEL=modèle.gguf", "SYSTEM=Café 盆栽", "CACHE=é", "API_KEY=clé", "É=1"]
    (tmp_path / ".env").write_text("".join(f"BONSAI_{line}\n" for line in lines), "utf-8")
    done = run("generate", "Hi", "--temp", 0, "--json", cwd=tmp_path, variables=ASCII_LOCALE)
    expected = demo.generate("Hi", system="Café 盆栽", temperature=0, fingerprint=True)
    assert json.loads(done.stdout)["logits_sha256"] == expected.logits_sha256
    with Server(cwd=tmp_path, env=os.environ | ASCII_LOCALE) as server:
        assert server.ask("/v1/models", x_api_key="clé".encode())[0] == 200
