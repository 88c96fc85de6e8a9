import base64
import io
import json
import re
import signal
import subprocess

import click
import pexpect
import pytest
from click.testing import CliRunner
from PIL import Image

from bonsai_mlx import BonsaiError, image
from bonsai_mlx.cli.group import cli
from bonsai_mlx.cli.terminal import pictures
from bonsai_mlx.cli.terminal.destination import Destination
from tests.cli.inline import call
from tests.helpers import COMMAND, run

SMALL = ["-m", "demo", "--size", "48x32", "--steps", "1", "--threads", "1"]


@pytest.fixture(scope="module")
def picture():
    return image.load("demo", threads=1).generate("A tree", seed=42, steps=1, width=48, height=32)


def test_a_default_name_is_never_written_over(picture, tmp_path):
    (tmp_path / "bonsai-42.png").write_text("Mine")
    done = run("image", *SMALL, "--seed", 42, "--json", input="A tree\n", cwd=tmp_path)
    said = json.loads(done.stdout)
    assert said.items() >= {"path": "bonsai-42-2.png", **picture.settings}.items()
    assert [*said["seconds"]] == ["Encoding", "Loading", "Step 1 of 1", "Decoding"]
    assert all(stage in done.stderr for stage in said["seconds"])
    assert (tmp_path / "bonsai-42.png").read_text() == "Mine"
    with Image.open(tmp_path / said["path"]) as saved:
        assert saved.tobytes() == picture.tobytes() and saved.text["prompt"] == "A tree"
    assert len([*tmp_path.iterdir()]) == 2


def test_a_dash_sends_the_png_to_stdout(picture):
    done = CliRunner().invoke(cli, ["image", "-p", "A tree", *SMALL, "--seed", "42", "-o", "-"])
    assert done.stdout_bytes == picture.encoded()


@pytest.mark.parametrize(("name", "kind"), [("a.PNG", "PNG"), ("a.jpg", "JPEG"), ("a", "PNG")])
def test_a_named_file_is_replaced_in_its_own_format(picture, tmp_path, name, kind):
    Image.new("RGB", (1, 1)).save(tmp_path / name, "PNG")
    assert Destination(tmp_path / name, replace=True).save(picture) == tmp_path / name
    with Image.open(tmp_path / name) as saved:
        assert (saved.format, saved.size) == (kind, (48, 32))


@pytest.mark.parametrize("name", ["notes", "notes.png", "link.jpg"])
def test_a_file_that_is_no_picture_is_refused_before_any_download(tmp_path, name):
    for notes in ("notes", "notes.png"):
        (tmp_path / notes).write_text("Mine")
    (tmp_path / "link.jpg").symlink_to("notes")
    done = call("image", "A tree", "-m", "./absent", "-o", name, cwd=tmp_path)
    assert done.returncode == 1 and f"{name} is not a PNG, JPEG or WebP picture" in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["Mine"] * 3


def test_a_file_that_appears_during_the_work_is_kept_and_so_is_the_picture(picture, tmp_path):
    (tmp_path / "notes").touch()
    destination = Destination(tmp_path / "notes", replace=True)
    (tmp_path / "notes").write_text("Mine")
    assert destination.save(picture).read_bytes() == picture.encoded()
    assert (tmp_path / "notes").read_text() == "Mine"


def test_an_interrupted_save_leaves_nothing(picture, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    destination = Destination(tmp_path, replace=True)
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        destination.save(picture)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["A tree", "-o", "absent/a.png"], "Cannot write to absent: there is no"),
        (["A tree", "-o", "absent/"], "there is no such folder"),
        (["A tree", "-o", "/dev/null"], "not an ordinary file"),
        (["A tree", "-o", "a.gif"], "must end in .png"),
        (["A tree", "-o", "-", "--json"], "rules out --json"),
        (["A tree", "--width", "500"], "Use 496 or 512"),
        (["A tree", "--size", "big"], "size must be like"),
        (["A tree", "--size", "64", "--height", "32"], "not both"),
        (["A tree", "-m", "."], "is not an image model"),
        (["tree " * 2000, "-m", "demo"], "reads at most 512"),
        (["image-1bit"], "use -m image-1bit"),
        ([], "There is no prompt.* image -m"),
    ],
)
def test_a_mistake_is_named_before_any_download(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bonsai_mlx.hub.repos.fetch_model", pytest.fail)
    with pytest.raises((BonsaiError, click.UsageError), match=message):
        CliRunner().invoke(cli, ["image", *flags], standalone_mode=False, catch_exceptions=False)
    assert not [*tmp_path.iterdir()]


def test_ctrl_c_keeps_the_old_file_and_leaves_no_other(picture, tmp_path):
    (tmp_path / "a.png").write_bytes(picture.encoded())
    command = [*COMMAND, "image", "A tree", *SMALL, "--steps", "100", "-o", "a.png"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Step 1 of" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [picture.encoded()]


@pytest.mark.parametrize(
    ("variable", "value", "pattern"),
    [
        ("TERM", "xterm-kitty", r"\x1b_G[^;]*m=[01];([^\x1b]{1,4096})\x1b\\"),
        ("TERM_PROGRAM", "iTerm.app", r"\x1b\]1337;File=inline=1:(.*)\a"),
    ],
)
def test_a_terminal_that_can_is_sent_the_picture(
    picture, monkeypatch, capsys, variable, value, pattern
):
    def shown(terminal):
        monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
        pictures.present(picture, "a.png")
        return capsys.readouterr().out

    for name in ("TERM", "TERM_PROGRAM"):
        monkeypatch.setenv(name, "tmux")
    assert shown(terminal=True) == "a.png\n"
    monkeypatch.setenv(variable, value)
    assert shown(terminal=False) == "a.png\n"
    data = base64.b64decode("".join(re.findall(pattern, shown(terminal=True))))
    assert Image.open(io.BytesIO(data)).tobytes() == picture.tobytes()


def test_the_repl_obeys_its_commands_and_outlives_mistakes(picture, tmp_path):
    lines = [
        *(":fast", ":show", ":hq", ":show", ":steps 1", ":size 48x32", ":seed 42", ":help"),
        *(":size 500", ":steps many", ":steps", ":nope", ":out absent/a.png", ":open maybe"),
        *("A tree", ":out my tree.png", "A tree", "A tree", ":out", ":seed", ":open off", ":show"),
        *(":quit", "Never drawn"),
    ]
    done = run("repl", "-m", "demo", "--cpu-te", input="\n".join(lines), cwd=tmp_path)
    assert re.findall("size .*, seed .*, out .*", done.stdout) == [
        f"size {shape}, seed random, out ., open off"
        for shape in ("384x384, steps 2", "512x512, steps 8", "48x32, steps 1")
    ]
    assert (done.stderr.count("Error:"), done.stderr.count("Encoding"), done.returncode) == (
        6,
        1,
        1,
    )
    saved = {path.name: Image.open(path).tobytes() for path in tmp_path.iterdir()}
    assert saved == dict.fromkeys(
        ["bonsai-42.png", "my tree.png", "my tree-2.png"], picture.tobytes()
    )


def test_ctrl_c_in_the_repl_gives_up_only_the_picture(tmp_path):
    arguments = [*COMMAND[1:], "repl", *SMALL, "--steps", "100"]
    child = pexpect.spawn(COMMAND[0], arguments, cwd=tmp_path, timeout=120, encoding="utf-8")
    child.expect_exact("\x1b[?2004h")  # The line editor has started.
    child.sendline("A tree")
    child.expect("Step 2 of 100")
    child.sendintr()
    child.expect(r"(?s)Interrupted.*\x1b\[\?2004h")
    child.sendline(":quit")
    child.expect(pexpect.EOF)
    child.close()
    assert child.exitstatus == 0 and not [*tmp_path.iterdir()]
