import nbformat
import pytest
from nbclient import NotebookClient

from tests.checkpoints import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_notebook_runs_offline_on_the_demo(path, monkeypatch):
    monkeypatch.setenv("BONSAI_MODEL", "demo")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    beside = {"metadata": {"path": path.parent}}  # As Jupyter runs it.
    notebook = NotebookClient(nbformat.read(path, 4), timeout=300, resources=beside).execute()
    model = {"7-hybrid": "toy_hybrid", "8-images": "toy_vision"}.get(path.stem, "demo")
    assert model in notebook.cells[1].outputs[-1].data["text/html"]
