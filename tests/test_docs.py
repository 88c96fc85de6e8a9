"""The examples in the docs run. A block that cannot, offline and alone, is marked `console`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import ROOT, write_folder
from tests.serving import Server

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {page: re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S) for page in PAGES}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCKS[page]], ids=lambda page: page.name
)
@pytest.mark.slow
def test_a_page_s_examples_run(page, tmp_path):
    write_folder(tmp_path / "unpacked")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"}
    with Server() as server:
        for language, command in (("sh", ["sh", "-e"]), ("python", [sys.executable])):
            script = "".join(code for kind, code in BLOCKS[page] if kind == language)
            script = script.replace("http://127.0.0.1:8080", server.url)
            done = subprocess.run(
                [*command, "-c", script],
                cwd=tmp_path,
                env=variables,
                capture_output=True,
                text=True,
                input="",
            )
            assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
