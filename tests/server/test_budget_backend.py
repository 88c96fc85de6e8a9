"""The backend whose memory is the server's budget."""

from types import SimpleNamespace

import pytest

from bonsai_mlx.engine.loading import startup
from bonsai_mlx.registry import BACKENDS


@pytest.mark.parametrize("slow", [False, True])
def test_a_gpu_that_auto_never_takes_does_not_set_the_budget(monkeypatch, slow):
    gpu = SimpleNamespace(why_not=lambda: None, known_to_be_slow=lambda: slow)
    monkeypatch.setattr(startup, "expected_gpus", lambda: [gpu])
    assert startup.expected_backend("auto") is (BACKENDS["cpu"] if slow else gpu)
