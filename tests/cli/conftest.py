import pytest


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("bonsai_mlx.hub.repos.fetch_model", lambda *_: pytest.fail("downloaded"))
