import pytest

from bonsai_mlx import registry


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Return a function that makes a device the `metal` backend, with an empty tuning cache."""

    def put(device):
        monkeypatch.setitem(registry.BACKENDS, "metal", registry.GpuEntry("metal", lambda: device))
        return device

    monkeypatch.setenv("BONSAI_CACHE", str(tmp_path))
    return put
