"""Replacing a file: what stays of the old one, and what two writers do to each other."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bonsai_mlx import BonsaiError, InputError
from bonsai_mlx.base.files import atomic_write
from bonsai_mlx.convert import convert, converter
from tests.helpers import assert_same_bits, logits, run


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_saved_chat_keeps_its_file_s_mode_and_link(tmp_path, demo, mode):
    real, link = tmp_path / "real.json", tmp_path / "links/chat.json"
    real.touch()
    real.chmod(mode)
    link.parent.mkdir()
    link.symlink_to("../real.json")
    demo.chat(system="Be private.").save(link)
    assert link.is_symlink() and "Be private." in real.read_text()
    assert real.stat().st_mode & 0o777 == mode


def test_a_private_file_is_private_while_it_is_written_and_a_new_one_is_ordinary(tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "ordinary").touch()
    for name, like in (("private", "private"), ("盆" * 80, "ordinary")):
        with atomic_write(tmp_path / name) as file:
            assert os.fstat(file.fileno()).st_mode == (tmp_path / like).stat().st_mode


def test_a_second_conversion_to_one_path_is_refused(tmp_path, folder):
    out, rivals = tmp_path / "out.gguf", []

    def meanwhile(*_):
        if not rivals:
            rivals.append(run("convert", "demo", out, "--quant", "q2_0", "--force"))

    convert(folder(), out, "pq2_0", progress=meanwhile)
    assert rivals[0].returncode == 1 and "another process is writing it" in rivals[0].stderr
    assert os.listdir(tmp_path) == [out.name]
    assert_same_bits(logits(out), logits(folder()))


def test_a_file_that_appears_while_the_source_is_fetched_survives(tmp_path, monkeypatch):
    out, real = tmp_path / "out.gguf", converter.open_checkpoint
    monkeypatch.setattr(converter, "open_checkpoint", lambda s, **_: out.touch() or real(s))
    with pytest.raises(InputError, match="already exists"):
        convert("demo", out, "pq2_0")


def test_what_a_killed_conversion_left_goes_with_the_next(tmp_path):
    script = (
        "import os; from bonsai_mlx.convert import convert;"
        "convert('demo', 'out.gguf', 'q2_0', progress=lambda *_: os.kill(os.getpid(), 9))"
    )
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
        assert len(os.listdir(tmp_path)) == 1
    (tmp_path / ".other.gguf-0123abcd.partial").touch()
    convert("demo", tmp_path / "out.gguf", "q2_0")
    assert sorted(os.listdir(tmp_path)) == [".other.gguf-0123abcd.partial", "out.gguf"]


def test_other_writers_take_turns(tmp_path):
    def write(n):
        with atomic_write(tmp_path / "file") as file:
            file.write(bytes([n]) * 50_000)
        data = (tmp_path / "file").read_bytes()
        assert data == data[:1] * 50_000

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(100)))
    assert os.listdir(tmp_path) == ["file"]


def test_on_a_disk_without_locks_the_later_writer_wins_whole(tmp_path, no_locks):
    path = tmp_path / "file"
    with pytest.raises(BonsaiError, match="another process"), atomic_write(path) as first:
        first.write(b"first")
        with atomic_write(path) as second:
            second.write(b"second")
    assert path.read_bytes() == b"second"
